//! Finds the programs that the tests and the demo need, and installs those that are missing into a cache.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{archive::sha512, run};

const CONTROL_PLANE: [&str; 2] = ["etcd", "kube-apiserver"];
const RELEASE: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-v1.34.1/envtest-v1.34.1";
const SUMS: [((&str, &str), &str, &str); 4] = [
    (
        ("linux", "x86_64"),
        "linux-amd64",
        "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
    ),
    (
        ("linux", "aarch64"),
        "linux-arm64",
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
    ),
    (
        ("macos", "x86_64"),
        "darwin-amd64",
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
    ),
    (
        ("macos", "aarch64"),
        "darwin-arm64",
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
    ),
];

/// The paths of `etcd` and `kube-apiserver`: from `KUBEBUILDER_ASSETS`, from `PATH`, from conda-forge, or else from the
/// archive that Kubernetes publishes for testing controllers.
pub fn control_plane() -> Result<[PathBuf; 2]> {
    if let Some(folder) = env::var_os("KUBEBUILDER_ASSETS").filter(|folder| !folder.is_empty()) {
        return both_in(folder.as_ref()).with_context(|| {
            format!("KUBEBUILDER_ASSETS is {}, which lacks etcd or kube-apiserver", folder.display())
        });
    }
    if let [Some(etcd), Some(server)] = CONTROL_PLANE.map(on_path) {
        return Ok([etcd, server]);
    }
    let folder = cached("control-plane-1.34", |folder| match conda() {
        Some(conda) => install(&conda, folder, &["etcd", "kubernetes-server=1.34"]),
        None => {
            let found = SUMS.iter().find(|(platform, ..)| *platform == (env::consts::OS, env::consts::ARCH));
            let (_, platform, sum) =
                found.context("there is no kube-apiserver to fetch for this platform; set KUBEBUILDER_ASSETS")?;
            download(&format!("{RELEASE}-{platform}.tar.gz"), sum, &folder.join("bin"))
        }
    })?;
    both_in(&folder.join("bin")).with_context(|| format!("{} is incomplete; delete it", folder.display()))
}

/// The path of a program: from `PATH`, or else from this package of conda-forge.
pub fn tool(name: &str, package: &str) -> Result<PathBuf> {
    if let Some(path) = on_path(name) {
        return Ok(path);
    }
    let folder = cached(package, |folder| match conda() {
        Some(conda) => install(&conda, folder, &[package]),
        None => bail!("{name} is needed: put it on PATH, or install micromamba and it will be fetched"),
    })?;
    Ok(folder.join("bin").join(name))
}

fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn both_in(folder: &Path) -> Option<[PathBuf; 2]> {
    Some(CONTROL_PLANE.map(|name| folder.join(name))).filter(|paths| paths.iter().all(|path| path.is_file()))
}

fn conda() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(on_path)
}

/// A folder of the cache, filled once. Tests that start together wait for one another, and an install that was cut short
/// starts afresh.
fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = home.unwrap_or_else(crate::target).join("azure-ccm");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    let folder = cache.join(name);
    if !folder.join("complete").exists() {
        eprintln!("Installing {}", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fill(&folder)?;
        File::create(folder.join("complete"))?;
    }
    Ok(folder)
}

fn install(conda: &Path, folder: &Path, packages: &[&str]) -> Result<()> {
    let options = ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
    run(Command::new(conda).args(options).arg(folder).args(packages).stdout(Stdio::null()))
}

/// Fetches a `.tar.gz`, and unpacks `etcd` and `kube-apiserver` from it if its SHA-512 is `sum`.
pub fn download(url: &str, sum: &str, folder: &Path) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    run(Command::new("curl")
        .args(["--fail", "--location", "--silent", "--show-error", "--max-time", "900", "--output"])
        .arg(archive.path())
        .arg(url))?;
    let bytes = fs::read(archive.path())?;
    let found = sha512(&bytes);
    ensure!(found == sum, "{url} has the SHA-512 {found}, not {sum}");
    fs::create_dir_all(folder)?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..])).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(name) = CONTROL_PLANE.into_iter().find(|name| path.ends_with(name)) {
            entry.unpack(folder.join(name))?;
        }
    }
    both_in(folder).map(drop).with_context(|| format!("{url} lacks etcd or kube-apiserver"))
}
