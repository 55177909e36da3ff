//! A model that answers one request after another, for `tracing-cuda top` to watch.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use tracing::info_span;

use crate::models::{LoadedModel, Network};
use crate::weights::Source;

#[derive(Clone, Copy)]
struct Request {
    prompt_tokens: NonZeroUsize,
    new_tokens: usize,
}

impl Request {
    fn parse(line: &str) -> Option<Self> {
        let (prompt_tokens, new_tokens) = line.trim().split_once(' ')?;
        Some(Self { prompt_tokens: prompt_tokens.parse().ok()?, new_tokens: new_tokens.trim().parse().ok()? })
    }

    /// The nth of an endless series, with prompts of 8 to 200 tokens and answers of 8 to 30.
    fn made_up(n: usize) -> Self {
        Self { prompt_tokens: NonZeroUsize::MIN.saturating_add(7 + n * 71 % 193), new_tokens: 8 + n * 5 % 23 }
    }
}

pub struct Server {
    model: LoadedModel,
    batch: usize,
}

impl Server {
    pub fn load(source: &Source, batch: usize, dtype: Option<DType>, device: &Device) -> Result<Self> {
        let _load = info_span!("load").entered();
        let model = LoadedModel::load(source, dtype, device)?;
        device.synchronize()?;
        Ok(Self { model, batch })
    }

    /// Answers the requests in a file, each with a line of output. With no file, it makes requests up for ever.
    pub fn run(&self, requests: Option<&Path>) -> Result<()> {
        let Some(path) = requests else {
            return (0..).try_for_each(|n| self.answer(Request::made_up(n)));
        };
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        for line in BufReader::new(file).lines() {
            let line = line?;
            let request = Request::parse(&line).with_context(|| {
                format!("{line:?} is not a request, which is the tokens of a prompt and of its answer, as in \"64 16\"")
            })?;
            self.answer(request)?;
            println!("answered {line}");
        }
        Ok(())
    }

    /// Each step ends with the copy of its result to the host, where a real server would use it.
    fn answer(&self, request: Request) -> Result<()> {
        let (batch, prompt_tokens) = (self.batch, request.prompt_tokens.get());
        match &self.model.network {
            Network::Bert(model) => {
                self.model.check_length(prompt_tokens)?;
                let _step = info_span!("embed", tokens = batch * prompt_tokens).entered();
                let input = self.model.token_ids(batch, prompt_tokens)?;
                model.forward(&input, &input.zeros_like()?, None)?.mean(1)?.to_device(&Device::Cpu)?;
            }
            Network::Llama { model, empty_cache } => {
                let length = prompt_tokens.saturating_add(request.new_tokens);
                self.model.check_length(length)?;
                let mut cache = empty_cache.clone();
                let mut step = |tokens, position| -> Result<()> {
                    let input = self.model.token_ids(batch, tokens)?;
                    model.forward(&input, position, &mut cache)?.to_device(&Device::Cpu)?;
                    Ok(())
                };
                info_span!("prefill", tokens = batch * prompt_tokens).in_scope(|| step(prompt_tokens, 0))?;
                for position in prompt_tokens..length {
                    info_span!("decode", tokens = batch, position).in_scope(|| step(1, position))?;
                }
            }
        }
        Ok(())
    }
}
