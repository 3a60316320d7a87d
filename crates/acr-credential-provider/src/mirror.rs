//! `--registry-mirror`: images that the container runtime pulls from another registry than the one that they name.

use crate::image::RegistryHost;

/// One pair of the flag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// What the names of the mirrored images begin with: a host, and perhaps a path.
    pub source: String,
    /// The registry that they are pulled from.
    pub target: RegistryHost,
}

/// All pairs of the flag.
#[derive(Clone, Debug, Default)]
pub struct Mirrors(Vec<Mirror>);

impl Mirrors {
    /// Reads `SOURCE:TARGET,...`. Also returns the pairs that are malformed. Those are left out, as upstream leaves them,
    /// so that one slip does not stop every pull on the node.
    pub fn parse(flag: &str) -> (Self, Vec<String>) {
        let mut mirrors = Vec::new();
        let mut malformed = Vec::new();
        for pair in flag.replace(' ', "").split(',').filter(|pair| !pair.is_empty()) {
            match Mirror::parse(pair) {
                Some(mirror) => mirrors.push(mirror),
                None => malformed.push(pair.to_owned()),
            }
        }
        (Self(mirrors), malformed)
    }

    /// The mirror of `image`. If several sources match, the longest wins.
    pub fn find(&self, image: &str) -> Option<&Mirror> {
        self.0.iter().filter(|mirror| mirror.covers(image)).max_by_key(|mirror| mirror.source.len())
    }

    /// Whether some mirror covers only a part of the host that `image` is on.
    pub(crate) fn splits_host_of(&self, image: &str) -> bool {
        let Some((host, _)) = image.split_once('/') else { return false };
        self.0.iter().filter_map(|mirror| mirror.source.split_once('/')).any(|(its_host, _)| its_host == host)
    }
}

impl Mirror {
    fn parse(pair: &str) -> Option<Self> {
        let (source, target) = pair.split_once(':')?;
        let source = source.trim_end_matches('/');
        if source.is_empty() || target.contains(':') {
            return None;
        }
        Some(Self { source: source.to_owned(), target: RegistryHost::of_image(target)? })
    }

    /// Whether the source has a path, and so covers only some of its host's images.
    fn has_path(&self) -> bool {
        self.source.contains('/')
    }

    /// The source must end where a part of the name ends: `mcr.microsoft.com` does not cover `mcr.microsoft.com.example`.
    fn covers(&self, image: &str) -> bool {
        let Some(rest) = image.strip_prefix(&self.source) else {
            return false;
        };
        // After a host, a colon begins a port, which makes another registry. After a path it begins a tag.
        let is_tag_or_digest = self.has_path() && rest.starts_with([':', '@']);
        rest.is_empty() || rest.starts_with('/') || is_tag_or_digest
    }
}
