//! A model with its input. One step is a forward pass and the copy of its result to the host.

use std::fmt;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::{self, BertModel};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use tracing::info_span;

use crate::Args;
#[cfg(feature = "cuda")]
use crate::graph::Graph;
use crate::weights::Source;

pub struct Workload {
    #[cfg(feature = "cuda")]
    graph: Option<Graph>,
    model: Model,
    input: Tensor,
    description: String,
}

enum Model {
    Bert { model: Box<BertModel>, token_types: Tensor },
    Llama { model: Box<Llama>, prompt: Cache, position: usize },
}

impl Workload {
    pub fn load(source: &Source, args: &Args, device: &Device) -> Result<Self> {
        let is_llama = match source.config["model_type"].as_str() {
            Some("bert") => false,
            Some("llama") => true,
            _ => {
                bail!("the config's model_type is {}, not \"bert\" or \"llama\"", source.config["model_type"])
            }
        };
        let (batch, tokens) = match args.model.as_str() {
            "bert" => (32, 256),
            _ if is_llama => (1, 64),
            _ => (1, 32),
        };
        let batch = args.batch.map_or(batch, NonZeroUsize::get);
        let tokens = args.tokens.map_or(tokens, NonZeroUsize::get);
        let dtype = args.dtype.unwrap_or(if is_llama && device.is_cuda() { DType::BF16 } else { DType::F32 });

        let load = if is_llama { load_llama } else { load_bert };
        let (model, input) = load(source, (batch, tokens), dtype, device)?;
        let description = format!(
            "{} weights, {} on the {}, batch {batch}, {}{tokens} tokens",
            if source.is_random() { "random" } else { "real" },
            dtype.as_str(),
            if device.is_cuda() { "GPU" } else { "CPU" },
            if is_llama { "one token after " } else { "" },
        );
        Ok(Self {
            #[cfg(feature = "cuda")]
            graph: args.graph.then(|| Graph::capture(|| model.forward(&input))).transpose()?,
            model,
            input,
            description,
        })
    }

    pub fn run(&self, steps: usize) -> Result<()> {
        for _ in 0..steps {
            let _step = info_span!("step").entered();
            self.forward()?.to_device(&Device::Cpu)?;
        }
        Ok(())
    }

    fn forward(&self) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(graph) = &self.graph {
            return graph.replay();
        }
        self.model.forward(&self.input)
    }
}

impl Model {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        Ok(match self {
            // A sentence embedding: the mean over the tokens.
            Self::Bert { model, token_types } => model.forward(input, token_types, None)?.mean(1)?,
            // Every step decodes from the same cache, so that all steps do the same work.
            Self::Llama { model, prompt, position } => {
                model.forward(input, *position, &mut prompt.clone())?
            }
        })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

fn load_bert(
    source: &Source,
    shape: (usize, usize),
    dtype: DType,
    device: &Device,
) -> Result<(Model, Tensor)> {
    let config: bert::Config = serde_json::from_value(source.config.clone()).context("bad BERT config")?;
    check_length(shape.1, config.max_position_embeddings)?;
    let model = Box::new(BertModel::load(source.weights(dtype, device)?, &config)?);
    let input = token_ids(shape, config.vocab_size, device)?;
    Ok((Model::Bert { model, token_types: input.zeros_like()? }, input))
}

fn load_llama(
    source: &Source,
    shape: (usize, usize),
    dtype: DType,
    device: &Device,
) -> Result<(Model, Tensor)> {
    let config: LlamaConfig = serde_json::from_value(source.config.clone()).context("bad Llama config")?;
    let (config, (batch, position)) = (config.into_config(false), shape);
    check_length(position.saturating_add(1), config.max_position_embeddings)?;
    let model = Box::new(Llama::load(source.weights(dtype, device)?, &config)?);
    let mut prompt = Cache::new(true, dtype, &config, device)?;
    model.forward(&token_ids(shape, config.vocab_size, device)?, 0, &mut prompt)?;
    Ok((Model::Llama { model, prompt, position }, token_ids((batch, 1), config.vocab_size, device)?))
}

fn check_length(tokens: usize, most: usize) -> Result<()> {
    ensure!(tokens <= most, "a step would see {tokens} tokens, and this model takes at most {most}");
    Ok(())
}

/// Any tokens give a step the same shapes, so no tokenizer is needed.
fn token_ids(shape: (usize, usize), vocabulary: usize, device: &Device) -> Result<Tensor> {
    let ids = (0..vocabulary as u32).cycle().take(shape.0 * shape.1);
    Ok(Tensor::from_iter(ids, device)?.reshape(shape)?)
}
