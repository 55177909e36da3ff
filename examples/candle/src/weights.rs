//! Where a model's config and weights come from.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use serde_json::Value;

use crate::hub;

const PRESETS: [(&str, &str); 3] = [
    ("minilm", include_str!("../presets/minilm.json")),
    ("llama", include_str!("../presets/llama.json")),
    ("bert", include_str!("../presets/bert.json")),
];

pub struct Source {
    pub config: Value,
    /// Empty for random weights.
    files: Vec<PathBuf>,
}

impl Source {
    pub fn find(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if let Some((_, config)) = PRESETS.iter().find(|(name, _)| *name == model) {
            Ok(Self { config: serde_json::from_str(config)?, files: Vec::new() })
        } else if path.is_file() {
            Ok(Self { config: read_json(path)?, files: Vec::new() })
        } else if path.is_dir() {
            Self::checkpoint(|name| {
                let file = path.join(name);
                file.canonicalize().with_context(|| format!("cannot open {}", file.display()))
            })
        } else if hub::is_model_name(model) {
            Self::checkpoint(|name| {
                hub::get(model, name).with_context(|| format!("cannot get {name} of {model} from the hub"))
            })
        } else {
            bail!(
                "`{model}` is not a preset (minilm, llama, bert), a file, a folder or OWNER/NAME on the hub"
            )
        }
    }

    fn checkpoint(get: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        let config = read_json(&get("config.json")?)?;
        let files = match get("model.safetensors") {
            Ok(file) => vec![file],
            Err(no_single_file) => {
                let index = read_json(&get("model.safetensors.index.json").or(Err(no_single_file))?)?;
                let shards = index["weight_map"].as_object().filter(|shards| !shards.is_empty());
                let shards = shards.context("model.safetensors.index.json lists no weights")?;
                let names: BTreeSet<_> = shards.values().filter_map(Value::as_str).collect();
                names.into_iter().map(get).collect::<Result<_>>()?
            }
        };
        Ok(Self { config, files })
    }

    pub fn is_random(&self) -> bool {
        self.files.is_empty()
    }

    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        if self.is_random() {
            return Ok(VarBuilder::from_backend(Box::new(Random), dtype, device.clone()));
        }
        let mut tensors = HashMap::new();
        for file in &self.files {
            let loaded = candle_core::safetensors::load(file, &Device::Cpu);
            tensors.extend(loaded.with_context(|| format!("cannot load {}", file.display()))?);
        }
        Ok(VarBuilder::from_tensors(tensors, dtype, device))
    }
}

/// Makes up each tensor that is asked for. A `VarMap` would too, but its tensors track gradients, which keeps
/// every intermediate result of a step alive.
struct Random;

impl SimpleBackend for Random {
    fn get(
        &self,
        shape: Shape,
        _: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        Tensor::rand(-0.04f32, 0.04, shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("cannot make up {name} without its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}

fn read_json(path: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    read().with_context(|| format!("cannot read {} as JSON", path.display()))
}
