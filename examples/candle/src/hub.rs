//! Files from the Hugging Face hub, kept in this package's `target/models`. `HF_ENDPOINT` and `HF_TOKEN` apply.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, process};

use anyhow::{Result, ensure};
use ureq::{AgentBuilder, RedirectAuthHeaders};

pub fn is_model_name(model: &str) -> bool {
    model.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name))
        && !model.ends_with(".json")
}

/// Whether `name` is safe as one part of a URL and of a path.
fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub fn get(model: &str, name: &str) -> Result<PathBuf> {
    ensure!(is_plain(name), "that is not a plain file name");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/models").join(model);
    let file = folder.join(name);
    if file.exists() {
        return Ok(file);
    }

    let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let agent = AgentBuilder::new()
        .timeout_read(Duration::from_secs(300))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .build();
    let mut request = agent.get(&format!("{hub}/{model}/resolve/main/{name}"));
    if let Ok(token) = env::var("HF_TOKEN") {
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    let response = request.call()?;

    eprintln!("downloading {}", file.display());
    fs::create_dir_all(&folder)?;
    // Only a whole file gets the name that later runs trust.
    let partial = folder.join(format!("{name}.{}.partial", process::id()));
    let copied = io::copy(&mut response.into_reader(), &mut File::create(&partial)?);
    copied.and_then(|_| fs::rename(&partial, &file)).inspect_err(|_| drop(fs::remove_file(&partial)))?;
    Ok(file)
}
