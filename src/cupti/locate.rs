//! Where libcupti may be, and who else may be using it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const VARIABLE: &str = "CUPTI_LIBRARY_PATH";
const NAMES: [&str; 3] = ["libcupti.so.13", "libcupti.so.12", "libcupti.so"];
const IN_TOOLKIT: [&str; 3] = ["lib64", "extras/CUPTI/lib64", "lib"];
const IN_WHEELS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"];

static USABLE: OnceLock<PathBuf> = OnceLock::new();

/// A copy that was refused stays loaded, so being loaded does not show which one works.
pub(super) fn note_usable(path: &Path) {
    USABLE.get_or_init(|| path.to_owned());
}

/// A tool that started this process, and the variable that shows it.
///
/// Asking CUPTI is not enough: under Nsight Systems its calls can succeed, and spoil the tool's report.
pub(super) fn rival() -> Option<(&'static str, &'static str)> {
    [
        ("Nsight Systems", "NSYS_PROFILING_SESSION_ID"),
        ("Nsight Compute", "NV_NSIGHT_INJECTION_TRANSPORT_TYPE"),
        ("Nsight Compute", "NV_NSIGHT_INJECTION_PORT_BASE"),
        ("an injected tool", "CUDA_INJECTION64_PATH"),
    ]
    .into_iter()
    .find(|(_, variable)| path_in(variable).is_some())
}

/// The path that the user gave, in the options or the environment.
pub(super) fn chosen(option: Option<&Path>) -> Option<PathBuf> {
    let path = option.map(Path::to_owned).or_else(|| path_in(VARIABLE))?;
    Some(libraries_in(&path).next().unwrap_or(path))
}

/// What to try, in order. A bare name is for the loader to look up.
pub(super) fn candidates() -> Vec<PathBuf> {
    // Two copies would not know of each other's subscribers.
    if let Some(loaded) = USABLE.get().cloned().or_else(already_loaded) {
        return vec![loaded];
    }
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"].into_iter().filter_map(path_in);
    let listed: Vec<_> = env::var_os("PYTHONPATH").iter().flat_map(env::split_paths).collect();
    let environments = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path_in);
    let system = path_in("HOME").map(|home| home.join(".local")).into_iter().chain(["/usr/local".into()]);

    // What the environment names comes before what is merely installed.
    let folders = (toolkits.flat_map(within(IN_TOOLKIT)))
        .chain(listed.into_iter().chain(environments.flat_map(site_packages)).flat_map(within(IN_WHEELS)))
        .chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from).into_iter().flat_map(within(IN_TOOLKIT)))
        .chain(system.flat_map(site_packages).flat_map(within(IN_WHEELS)));
    // An empty entry of a list means the working directory, which is no place to load code from.
    let files =
        folders.filter(|folder| folder.is_absolute()).filter_map(|folder| libraries_in(&folder).next());
    NAMES.into_iter().map(PathBuf::from).chain(files).collect()
}

pub(super) fn not_found() -> String {
    format!(
        "libcupti was not found: install the CUDA toolkit or NVIDIA's wheel (nvidia-cuda-cupti, or \
         nvidia-cuda-cupti-cu12 for CUDA 12), or set {VARIABLE} to its path"
    )
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn libraries_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    NAMES.map(|name| folder.join(name)).into_iter().filter(|path| path.is_file())
}

/// A copy that something else, such as PyTorch, has loaded.
fn already_loaded() -> Option<PathBuf> {
    loaded_library(&["libcupti.so", "libcupti-"])
}

/// PyTorch's profiler uses CUPTI without subscribing, so CUPTI does not say that it is taken.
pub(crate) fn is_libtorch_loaded() -> bool {
    loaded_library(&["libtorch"]).is_some()
}

fn loaded_library(prefixes: &[&str]) -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_it = |path: &&Path| {
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        prefixes.iter().any(|prefix| name.starts_with(prefix)) && path.is_file()
    };
    paths.find(is_it).map(Path::to_owned)
}

fn within<const N: usize>(folders: [&'static str; N]) -> impl Fn(PathBuf) -> [PathBuf; N] {
    move |root| folders.map(|folder| root.join(folder))
}

/// Where pip installs under this prefix.
fn site_packages(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    let folders = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons = folders.filter(|folder| folder.file_name().as_encoded_bytes().starts_with(b"python3"));
    pythons.map(|python| python.path()).flat_map(within(["site-packages", "dist-packages"]))
}
