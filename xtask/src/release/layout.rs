//! An OCI image layout: blobs that are named by their digests, and an index that says where to start.

use std::{
    collections::{BTreeMap, HashMap},
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use oci_spec::image::{
    ANNOTATION_REF_NAME, Descriptor, ImageIndex, ImageIndexBuilder, MediaType, OciLayoutBuilder, SCHEMA_VERSION,
    Sha256Digest,
};
use serde::Serialize;

use super::VERSION;
use crate::archive::{Archive, sha256};

const BLOB_FOLDER: &str = "blobs/sha256/";
const INDEX_FILE: &str = "index.json";

/// A layout in memory.
#[derive(Default)]
pub(super) struct Layout {
    /// By their SHA-256 in hex.
    blobs: BTreeMap<String, Vec<u8>>,
}

impl Layout {
    pub(super) fn add_blob(&mut self, media_type: MediaType, bytes: Vec<u8>) -> Result<Descriptor> {
        let hex = sha256(&bytes);
        let descriptor = Descriptor::new(media_type, bytes.len() as u64, hex.parse::<Sha256Digest>()?);
        self.blobs.insert(hex, bytes);
        Ok(descriptor)
    }

    pub(super) fn add_json(&mut self, media_type: MediaType, document: &impl Serialize) -> Result<Descriptor> {
        self.add_blob(media_type, sorted_json(document)?)
    }

    /// Takes in the blobs of an archive that [`Layout::into_archive`] made, and returns the descriptor of its image.
    pub(super) fn import(&mut self, path: &Path) -> Result<Descriptor> {
        let mut index = None;
        for entry in tar::Archive::new(std::fs::File::open(path)?).entries()? {
            let mut entry = entry?;
            let name = entry.path()?.display().to_string();
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            if let Some(hex) = name.strip_prefix(BLOB_FOLDER) {
                ensure!(sha256(&bytes) == hex, "{name} is damaged");
                self.blobs.insert(hex.to_owned(), bytes);
            } else if name == INDEX_FILE {
                index = Some(ImageIndex::from_reader(&bytes[..])?);
            }
        }
        let index = index.context("the archive has no index")?;
        let mut image = index.manifests().first().cloned().context("the archive has no image")?;
        image.set_annotations(None);
        Ok(image)
    }

    /// The layout as a tar archive, in which `root` is tagged with the version.
    pub(super) fn into_archive(self, mut root: Descriptor) -> Result<Vec<u8>> {
        root.set_annotations(Some(HashMap::from([(ANNOTATION_REF_NAME.to_owned(), VERSION.to_owned())])));
        let index = ImageIndexBuilder::default().schema_version(SCHEMA_VERSION).manifests([root]).build()?;
        let marker = OciLayoutBuilder::default().image_layout_version("1.0.0").build()?;

        let mut archive = Archive::default();
        for (hex, bytes) in &self.blobs {
            archive.file(&format!("{BLOB_FOLDER}{hex}"), 0o644, bytes)?;
        }
        archive.file(INDEX_FILE, 0o644, &sorted_json(&index)?)?;
        archive.file("oci-layout", 0o644, &sorted_json(&marker)?)?;
        archive.finish()
    }
}

/// `oci-spec` keeps labels and annotations in hash maps, whose order would change the digest from run to run.
fn sorted_json(document: &impl Serialize) -> Result<Vec<u8>> {
    let mut value = serde_json::to_value(document)?;
    value.sort_all_objects();
    Ok(serde_json::to_vec(&value)?)
}
