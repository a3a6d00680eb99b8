//! Sampling and scoring.

use pyo3::{buffer::PyBuffer, prelude::*};
use text_gen_kernels::sampling::{
    self, Fault, SampleRequest, SamplerOutput, SamplingParams, Scored, Vocabulary, Watermark,
};

use crate::{
    arrays::{values, values_mut},
    device::Cpu,
};

/// `text_gen.sampling.types.SamplingParams`.
#[derive(FromPyObject)]
struct ParamsFields {
    watermark: Option<(f32, f32)>,
    repetition_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    min_new_tokens: usize,
    stop_token_ids: Vec<u32>,
    allowed_token_ids: Vec<u32>,
    bad_words: Vec<Vec<u32>>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    typical_p: f32,
    seed: u64,
    top_n: usize,
    raw_logprobs: bool,
}

/// A request's parameters, converted once and not at every step.
#[pyclass(frozen)]
pub struct NativeParams(SamplingParams);

#[pymethods]
impl NativeParams {
    #[new]
    fn new(mut fields: ParamsFields) -> Self {
        fields.allowed_token_ids.sort_unstable();
        fields.allowed_token_ids.dedup();
        Self(SamplingParams {
            watermark: fields.watermark.map(|(gamma, delta)| Watermark { gamma, delta }),
            repetition_penalty: fields.repetition_penalty,
            frequency_penalty: fields.frequency_penalty,
            presence_penalty: fields.presence_penalty,
            logit_bias: fields.logit_bias,
            min_new_tokens: fields.min_new_tokens,
            stop_token_ids: fields.stop_token_ids,
            allowed_token_ids: fields.allowed_token_ids,
            bad_words: fields.bad_words,
            temperature: fields.temperature,
            top_k: fields.top_k,
            top_p: fields.top_p,
            min_p: fields.min_p,
            typical_p: fields.typical_p,
            seed: fields.seed,
            top_n: fields.top_n,
            raw_logprobs: fields.raw_logprobs,
        })
    }
}

/// The parameters, the tokens so far, the length of the prompt, the allowed ids, and the draft.
type RequestFields = (Py<NativeParams>, PyBuffer<u32>, usize, Option<PyBuffer<u8>>, Option<u32>);

/// The token, its logprob, the likeliest tokens, and the name of the fault if there was one.
type OutputFields = (u32, f32, Vec<(u32, f32)>, Option<&'static str>);

fn into_fields(output: SamplerOutput) -> OutputFields {
    match output {
        Ok(Scored { token, logprob, top }) => (token, logprob, top, None),
        Err(Fault::NotFinite) => (0, 0.0, Vec::new(), Some("not_finite")),
        Err(Fault::NothingAllowed) => (0, 0.0, Vec::new(), Some("nothing_allowed")),
        Err(Fault::Skipped) => (0, 0.0, Vec::new(), None),
    }
}

#[pyfunction]
pub fn sample(
    cpu: &Bound<'_, Cpu>,
    mut logits: PyBuffer<f32>,
    requests: Vec<RequestFields>,
    known: usize,
    end_ids: Vec<u32>,
) -> PyResult<Vec<OutputFields>> {
    let requests = requests.iter().map(|(params, tokens, prompt_length, allowed, draft)| {
        let allowed = allowed.as_ref().map(values).transpose()?;
        Ok(SampleRequest {
            params: &params.get().0,
            tokens: values(tokens)?,
            prompt_length: *prompt_length,
            allowed,
            draft: *draft,
        })
    });
    let (requests, logits) = (requests.collect::<PyResult<Vec<_>>>()?, values_mut(&mut logits)?);
    let outputs =
        cpu.get().run(cpu.py(), |cpu| sampling::sample(cpu, logits, &Vocabulary { known, end_ids }, &requests));
    Ok(outputs.into_iter().map(into_fields).collect())
}

#[pyfunction]
pub fn score(
    cpu: &Bound<'_, Cpu>,
    mut logits: PyBuffer<f32>,
    tokens: PyBuffer<u32>,
    top_n: usize,
) -> PyResult<Vec<OutputFields>> {
    let (logits, tokens) = (values_mut(&mut logits)?, values(&tokens)?);
    let outputs = cpu.get().run(cpu.py(), |cpu| sampling::score(cpu, logits, tokens, top_n));
    Ok(outputs.into_iter().map(into_fields).collect())
}
