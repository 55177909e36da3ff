//! candle's BERT and Llama, loaded from a config and its weights.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::{self, BertModel};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};

use crate::weights::Source;

pub enum Network {
    Bert(Box<BertModel>),
    /// Each sequence starts from a clone of the empty cache, which shares its tables of rotations.
    Llama {
        model: Box<Llama>,
        empty_cache: Cache,
    },
}

pub struct LoadedModel {
    pub network: Network,
    pub dtype: DType,
    vocabulary: usize,
    max_tokens: usize,
    device: Device,
}

impl LoadedModel {
    pub fn load(source: &Source, dtype: Option<DType>, device: &Device) -> Result<Self> {
        let (config, device) = (source.config.clone(), device.clone());
        match source.config["model_type"].as_str() {
            Some("bert") => {
                let config: bert::Config = serde_json::from_value(config).context("bad BERT config")?;
                let dtype = dtype.unwrap_or(DType::F32);
                let model = BertModel::load(source.weights(dtype, &device)?, &config)?;
                let (vocabulary, max_tokens) = (config.vocab_size, config.max_position_embeddings);
                Ok(Self { network: Network::Bert(Box::new(model)), dtype, vocabulary, max_tokens, device })
            }
            Some("llama") => {
                let config: LlamaConfig = serde_json::from_value(config).context("bad Llama config")?;
                let config = config.into_config(false);
                let dtype = dtype.unwrap_or(if device.is_cuda() { DType::BF16 } else { DType::F32 });
                let model = Box::new(Llama::load(source.weights(dtype, &device)?, &config)?);
                let network =
                    Network::Llama { model, empty_cache: Cache::new(true, dtype, &config, &device)? };
                let (vocabulary, max_tokens) = (config.vocab_size, config.max_position_embeddings);
                Ok(Self { network, dtype, vocabulary, max_tokens, device })
            }
            _ => bail!("the config's model_type is {}, not \"bert\" or \"llama\"", config["model_type"]),
        }
    }

    pub fn check_length(&self, tokens: usize) -> Result<()> {
        let most = self.max_tokens;
        ensure!(tokens <= most, "a step would see {tokens} tokens, and this model takes at most {most}");
        Ok(())
    }

    /// Any tokens give a step the same shapes, so no tokenizer is needed.
    pub fn token_ids(&self, batch: usize, tokens: usize) -> Result<Tensor> {
        let ids = (0..self.vocabulary as u32).cycle().take(batch * tokens);
        Ok(Tensor::from_iter(ids, &self.device)?.reshape((batch, tokens))?)
    }
}
