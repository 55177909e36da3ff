//! A model with its input. One step is a forward pass and the copy of its result to the host.

use std::fmt;
use std::num::NonZeroUsize;

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::llama::{Cache, Llama};
use tracing::info_span;

use crate::args::Args;
#[cfg(feature = "cuda")]
use crate::graph::Graph;
use crate::models::{LoadedModel, Network};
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
        let loaded = LoadedModel::load(source, args.dtype, device)?;
        let (is_llama, dtype) = (matches!(loaded.network, Network::Llama { .. }), loaded.dtype);
        let (batch, tokens) = match args.model.as_str() {
            "bert" => (32, 256),
            _ if is_llama => (1, 64),
            _ => (1, 32),
        };
        let batch = args.batch.map_or(batch, NonZeroUsize::get);
        let tokens = args.tokens.map_or(tokens, NonZeroUsize::get);
        loaded.check_length(tokens.saturating_add(is_llama.into()))?;

        let (sequences, next_token) = (loaded.token_ids(batch, tokens)?, loaded.token_ids(batch, 1)?);
        let (model, input) = match loaded.network {
            Network::Bert(model) => (Model::Bert { model, token_types: sequences.zeros_like()? }, sequences),
            Network::Llama { model, empty_cache: mut prompt } => {
                model.forward(&sequences, 0, &mut prompt)?;
                (Model::Llama { model, prompt, position: tokens }, next_token)
            }
        };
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
