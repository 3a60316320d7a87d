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
const ENVTEST_URL_PREFIX: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-v1.34.1/envtest-v1.34.1";

/// The paths of `etcd` and `kube-apiserver`: from `KUBEBUILDER_ASSETS`, from `PATH`, from conda-forge, or else from the
/// archive that Kubernetes publishes for testing controllers.
pub fn control_plane() -> Result<[PathBuf; 2]> {
    if let Some(folder) = env::var_os("KUBEBUILDER_ASSETS").filter(|folder| !folder.is_empty()) {
        return control_plane_in(folder.as_ref()).with_context(|| {
            format!("KUBEBUILDER_ASSETS is {}, which lacks etcd or kube-apiserver", folder.display())
        });
    }
    if let [Some(etcd), Some(api_server)] = CONTROL_PLANE.map(find_on_path) {
        return Ok([etcd, api_server]);
    }
    let folder = install_once("control-plane-1.34", |folder| match find_conda() {
        Some(conda) => conda_install(&conda, folder, &["etcd", "kubernetes-server=1.34"]),
        None => download_envtest(&folder.join("bin")),
    })?;
    control_plane_in(&folder.join("bin")).with_context(|| format!("{} is incomplete; delete it", folder.display()))
}

/// The path of the program `name`: from `PATH`, or else from conda-forge's `package`.
pub fn tool(name: &str, package: &str) -> Result<PathBuf> {
    if let Some(path) = find_on_path(name) {
        return Ok(path);
    }
    let folder = install_once(package, |folder| match find_conda() {
        Some(conda) => conda_install(&conda, folder, &[package]),
        None => bail!("{name} is needed: put it on PATH, or install micromamba and it will be fetched"),
    })?;
    Ok(folder.join("bin").join(name))
}

/// The path of `helm`, which is installed if need be.
pub fn helm() -> Result<PathBuf> {
    tool("helm", "kubernetes-helm")
}

/// The path of a program that only the system's package manager can install. Debian's package has the program's name.
pub fn system_tool(name: &str) -> Result<PathBuf> {
    find_on_path(name).with_context(|| format!("{name} is needed; on Debian or Ubuntu, run `apt-get install {name}`"))
}

fn find_on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

fn find_conda() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(find_on_path)
}

fn control_plane_in(folder: &Path) -> Option<[PathBuf; 2]> {
    let paths = CONTROL_PLANE.map(|name| folder.join(name));
    paths.iter().all(|path| path.is_file()).then_some(paths)
}

/// Returns the cache's folder `name`, after calling `install` on it if no earlier call has succeeded. Tests that start
/// together wait for one another, and an install that was cut short starts afresh.
fn install_once(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache_home = match (env::var_os("XDG_CACHE_HOME"), env::home_dir()) {
        (Some(folder), _) => PathBuf::from(folder),
        (None, Some(home)) => home.join(".cache"),
        (None, None) => crate::target(),
    };
    let cache = cache_home.join("azure-ccm");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    let folder = cache.join(name);
    let marker = folder.join("complete");
    if !marker.exists() {
        eprintln!("Installing {}", folder.display());
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        install(&folder)?;
        File::create(marker)?;
    }
    Ok(folder)
}

fn conda_install(conda: &Path, folder: &Path, packages: &[&str]) -> Result<()> {
    let options = ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
    run(Command::new(conda).args(options).arg(folder).args(packages).stdout(Stdio::null()))
}

fn download_envtest(folder: &Path) -> Result<()> {
    let (platform, expected_sha512) = match (env::consts::OS, env::consts::ARCH) {
        ("linux", "x86_64") => (
            "linux-amd64",
            "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
        ),
        ("linux", "aarch64") => (
            "linux-arm64",
            "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
        ),
        ("macos", "x86_64") => (
            "darwin-amd64",
            "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
        ),
        ("macos", "aarch64") => (
            "darwin-arm64",
            "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
        ),
        _ => bail!("there is no kube-apiserver to fetch for this platform; set KUBEBUILDER_ASSETS"),
    };
    download(&format!("{ENVTEST_URL_PREFIX}-{platform}.tar.gz"), expected_sha512, folder)
}

/// Fetches a `.tar.gz`, checks its SHA-512, and unpacks `etcd` and `kube-apiserver` from it into `folder`.
pub fn download(url: &str, expected_sha512: &str, folder: &Path) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    run(Command::new("curl")
        .args(["--fail", "--location", "--silent", "--show-error", "--max-time", "900", "--output"])
        .arg(archive.path())
        .arg(url))?;
    let bytes = fs::read(archive.path())?;
    let actual_sha512 = sha512(&bytes);
    ensure!(actual_sha512 == expected_sha512, "{url} has the SHA-512 {actual_sha512}, not {expected_sha512}");

    fs::create_dir_all(folder)?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(&bytes[..])).entries()? {
        let mut entry = entry?;
        let path = entry.path()?;
        if let Some(name) = CONTROL_PLANE.into_iter().find(|name| path.ends_with(name)) {
            entry.unpack(folder.join(name))?;
        }
    }
    ensure!(control_plane_in(folder).is_some(), "{url} lacks etcd or kube-apiserver");
    Ok(())
}
