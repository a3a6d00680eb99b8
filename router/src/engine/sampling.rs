//! How a request wants its tokens chosen.

use text_gen_proto::{self as proto, SamplingDefaults};

use super::{
    Error,
    checks::{real, require, strings, token_ids},
};

// Each sequence of a request gets its own copy of these.
const MAX_BIASES: usize = 16_384;
const MAX_BAD_WORDS: usize = 1024;
const MAX_BAD_WORD_BYTES: usize = 128;

/// An unset field is the model's default where the API takes those. Otherwise it is off, but for the temperature,
/// which is 1, and the seed, which is drawn.
#[derive(Debug, Default)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub logit_bias: Vec<(u32, f64)>,
    pub allowed_token_ids: Option<Vec<u32>>,
    pub bad_words: Vec<String>,
    pub min_new_tokens: Option<i64>,
    pub seed: Option<u64>,
    pub top_n: Option<i64>,
    pub watermark: bool,
}

impl Sampling {
    /// The settings that need neither the server's limits nor the tokenizer.
    pub(super) fn check(&self, defaults: &SamplingDefaults, vocab_size: u32) -> Result<proto::Sampling, Error> {
        let share = |field, value, default: Option<f32>| {
            real(field, value, default.unwrap_or(1.0), "above 0 and at most 1", |p| p > 0.0 && p <= 1.0)
        };
        let penalty = |field, value, default: Option<f32>| {
            real(field, value, default.unwrap_or(0.0), "from -2 to 2", |x| x.abs() <= 2.0)
        };
        let bias = |&(id, bias): &(u32, f64)| {
            require("logit_bias", Some(id), &format!("keyed by token ids below {vocab_size}"), |id| id < vocab_size)?;
            Ok((id, real("logit_bias", Some(bias), 0.0, "from -100 to 100", |x| x.abs() <= 100.0)?))
        };
        let biases = Some(self.logit_bias.len());
        require("logit_bias", biases, &format!("for at most {MAX_BIASES} tokens"), |count| count <= MAX_BIASES)?;
        strings("bad_words", &self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_BYTES)?;
        let allowed = self.allowed_token_ids.as_deref();
        require("allowed_token_ids", allowed.map(<[u32]>::len), "a list of at least 1 id", |count| count > 0)?;
        let top_k = require("top_k", self.top_k, "at least 1", |k| k >= 1)?.or(defaults.top_k.map(i64::from));
        let (temperature, repetition) =
            (defaults.temperature.unwrap_or(1.0), defaults.repetition_penalty.unwrap_or(1.0));
        let (positive, fraction) = ("above 0, and below 3e38", "from 0 to 1");
        Ok(proto::Sampling {
            temperature: real("temperature", self.temperature, temperature, "0 or more, and below 3e38", |t| t >= 0.0)?,
            top_k: top_k.filter(|&k| k < vocab_size.into()).unwrap_or(0) as u32,
            top_p: share("top_p", self.top_p, defaults.top_p)?,
            typical_p: share("typical_p", self.typical_p, defaults.typical_p)?,
            min_p: real("min_p", self.min_p, defaults.min_p.unwrap_or(0.0), fraction, |p| (0.0..=1.0).contains(&p))?,
            repetition_penalty: real("repetition_penalty", self.repetition_penalty, repetition, positive, |x| x > 0.0)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty, defaults.frequency_penalty)?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty, defaults.presence_penalty)?,
            logit_bias: self.logit_bias.iter().map(bias).collect::<Result<_, Error>>()?,
            allowed_token_ids: token_ids("allowed_token_ids", allowed.unwrap_or_default(), vocab_size)?,
            bad_words: defaults.bad_words.clone(),
            ..proto::Sampling::default()
        })
    }
}
