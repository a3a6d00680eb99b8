//! Refuses the fields that change the output on some other server or route, but that this route does not have.
//!
//! Any other unknown field is ignored, since clients send many that mean nothing to a model.

use std::{collections::HashSet, sync::LazyLock};

use schemars::{JsonSchema, SchemaGenerator};
use serde_json::Value;

use crate::engine::Error;

/// Names, and as JSON their values that ask for nothing. So do `null`, `""` and `[]`.
type Row = (&'static str, &'static [&'static str]);

/// The names in a row mean much the same, so an error can offer the one that the route has.
const SYNONYMS: &[Row] = &[
    ("max_tokens max_new_tokens max_completion_tokens max_output_tokens max_length n_predict num_predict", &["-1"]),
    ("min_tokens min_new_tokens min_length", &["0"]),
    ("stop stop_sequences stop_strings stop_words stop_regex", &[]),
    ("stop_token_ids eos_token_id", &[]),
    ("include_stop_str_in_output no_stop_trim", &["false"]),
    ("truncate_prompt_tokens truncate", &[]),
    ("n best_of num_return_sequences n_cmpl", &["1"]),
    ("echo return_full_text", &["false"]),
    ("seed random_seed sampling_seed", &[]),
    ("typical_p typical typ_p", &["1"]),
    ("repetition_penalty repeat_penalty", &["1"]),
    ("logit_bias sequence_bias", &["{}"]),
    ("bad_words bad_words_ids banned_strings banned_tokens suppress_tokens begin_suppress_tokens", &[]),
    (
        "response_format grammar guided_json guided_regex guided_choice guided_grammar structured_outputs json_schema \
         regex ebnf structural_tag",
        &[r#"{"type":"text"}"#],
    ),
    ("adapter_id lora lora_path lora_request", &[]),
    ("tools functions", &[]),
    ("tool_choice function_call", &[r#""none""#, r#""auto""#]),
];
const OTHERS: &[Row] = &[
    ("chat_template suffix input_prefix input_suffix prefix system system_prompt negative_prompt prompt_embeds", &[]),
    ("logprob_token_ids images image_data audio web_search_options reasoning_budget_message", &[]),
    ("mm_processor_kwargs media_io_kwargs", &["{}"]),
    ("modalities", &[r#"["text"]"#]),
    ("truncation_side", &[r#""left""#]),
    ("include_reasoning", &["true"]),
    ("use_beam_search watermark token_healing return_token_ids return_tokens_as_token_ids", &["false"]),
    ("num_beams num_beam_groups beam_width length_penalty encoder_repetition_penalty guidance_scale tfs tfs_z", &["1"]),
    (
        "no_repeat_ngram_size encoder_no_repeat_ngram_size diversity_penalty penalty_alpha epsilon_cutoff eta_cutoff \
         top_a mirostat mirostat_mode dynatemp_range xtc_probability dry_multiplier smoothing_factor n_indent",
        &["0"],
    ),
    ("repeat_last_n", &["-1"]),
    ("top_n_sigma t_max_predict_ms", &["0", "-1"]),
    (
        "forced_bos_token_id forced_eos_token_id force_words_ids exponential_decay_length_penalty max_time dola_layers \
         top_h samplers logits_processors custom_logit_processor repetition_detection",
        &[],
    ),
    // What is inside these would be lost.
    ("extra_body sampling_params generation_config generate_kwargs vllm_xargs options parameters", &["{}"]),
];

/// The names of the fields that a route has.
pub struct Supported(HashSet<String>);

impl Supported {
    /// Those in the schema of a request, and those that it checks for itself.
    pub fn of<Request: JsonSchema>(more: &[&str]) -> Self {
        let schema = SchemaGenerator::default().into_root_schema_for::<Request>();
        let fields = schema.get("properties").and_then(Value::as_object).expect("a request is an object");
        Self(fields.keys().map(String::as_str).chain(more.iter().copied()).map(String::from).collect())
    }

    /// Whether the field is one that changes the output, here or elsewhere.
    pub fn knows(&self, field: &str) -> bool {
        static NAMES: LazyLock<HashSet<&str>> =
            LazyLock::new(|| SYNONYMS.iter().chain(OTHERS).flat_map(|(names, _)| names.split(' ')).collect());
        self.0.contains(field) || NAMES.contains(field)
    }

    pub fn refuse_others(&self, body: &Value) -> Result<(), Error> {
        let Some(body) = body.as_object() else { return Ok(()) };
        for (names, neutral) in SYNONYMS.iter().chain(OTHERS) {
            let is_used = |name: &&str| body.get(*name).is_some_and(|value| !is_neutral(value, neutral));
            if let Some(field) = names.split(' ').filter(|name| !self.0.contains(*name)).find(is_used) {
                let ours = names.split(' ').find(|name| self.0.contains(*name));
                return Err(match ours.filter(|_| SYNONYMS.contains(&(*names, *neutral))) {
                    Some(ours) => Error::replaced(field, ours),
                    None => Error::invalid(field, "is not supported. Leave it out"),
                });
            }
        }
        Ok(())
    }
}

fn is_neutral(value: &Value, neutral: &[&str]) -> bool {
    let text = value.to_string();
    ["null", "\"\"", "[]"].iter().chain(neutral).any(|neutral| *neutral == text)
}
