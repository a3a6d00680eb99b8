//! Which model is served, and what is changed about it.

use std::path::PathBuf;

use clap::{
    Args,
    builder::{BoolishValueParser, NonEmptyStringValueParser},
};
use serde::Serialize;

#[derive(Debug, Args, Serialize)]
pub struct ModelFlags {
    /// A model on the Hugging Face Hub, a folder, or a GGUF file. For GGUF on the Hub, add the type: owner/name:Q4_K_M
    #[arg(long, env, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    #[serde(rename = "model")]
    pub(super) model_id: String,
    /// A branch, tag or commit of a Hub model [default: main]
    #[arg(long, env)]
    revision: Option<String>,
    /// A Hub id, folder or tokenizer.json to take the tokenizer from [default: the model]
    #[arg(long, env, value_name = "TOKENIZER")]
    tokenizer_id: Option<String>,
    /// A small model with the same tokenizer, on the Hub or in a folder, that drafts tokens for speculative decoding
    #[arg(long, env, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    draft_model: Option<String>,
    /// A file that replaces tokenizer_config.json, and so the chat template
    #[arg(long, env, value_name = "FILE")]
    #[serde(rename = "tokenizer_config")]
    tokenizer_config_path: Option<PathBuf>,
    /// Where downloads are kept [default: the Hub's usual cache]
    #[arg(long, env, value_name = "FOLDER")]
    #[serde(rename = "hub_cache")]
    huggingface_hub_cache: Option<PathBuf>,
    /// Read the weight files from here, and only the config and the tokenizer from the model
    #[arg(long, env, value_name = "FOLDER")]
    #[serde(rename = "weights_folder")]
    weights_cache_override: Option<PathBuf>,
    /// Run the Python code that comes with the model. Read it first, and pin it with --revision
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    trust_remote_code: bool,
    /// Stretch the rotary positions in this way, in place of the model's own [default: linear, if there is a factor]
    #[arg(long, env, value_name = "KIND", value_parser = ["linear", "dynamic"], ignore_case = true)]
    rope_scaling: Option<String>,
    /// How many times longer that makes the context [default: 1]
    #[arg(long, env, value_name = "FACTOR", value_parser = factor)]
    rope_factor: Option<f64>,
    /// Round the weights to int8 or int4 as they load. A quantized checkpoint needs no flag, but takes TGI's names
    #[arg(long, env, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "true")]
    quantize: Option<String>,
    /// What the KV cache holds: int8 for about twice the tokens, float16 or bfloat16. The fp8 names of TGI and vLLM
    /// mean int8 [default: auto, which follows --dtype]
    #[arg(long, env, value_name = "TYPE")]
    kv_cache_dtype: Option<String>,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|factor: &f64| *factor > 0.0 && factor.is_finite()).ok_or("it must be a number above 0")
}

impl ModelFlags {
    /// Fills in the defaults that depend on another flag, and gives each value one spelling.
    pub(super) fn resolve(&mut self, warnings: &mut Vec<String>) -> Result<(), String> {
        self.quantize = self.quantize(warnings)?;
        self.kv_cache_dtype = self.kv_cache_dtype(warnings)?.map(String::from);
        let implied = self.rope_factor.map(|_| "linear");
        self.rope_scaling = self.rope_scaling.as_deref().or(implied).map(str::to_ascii_lowercase);
        self.rope_factor.get_or_insert(1.0);
        Ok(())
    }

    /// What most of TGI's names mean depends on the model's files, so the check decides that.
    fn quantize(&self, warnings: &mut Vec<String>) -> Result<Option<String>, String> {
        let Some(name) = self.quantize.as_deref().map(str::to_ascii_lowercase) else { return Ok(None) };
        let refuse = |why| {
            Err(format!(
                "--quantize {name} (or QUANTIZE) is not supported: {why}. Leave it out, or pass --quantize int8 or \
                 int4 with a model in float32, float16 or bfloat16"
            ))
        };
        let format = match name.as_str() {
            "false" => return Ok(None),
            // Up to v0.6 it was a switch for 8-bit bitsandbytes.
            "true" => "bitsandbytes",
            "eetq" => {
                warnings
                    .push("--quantize eetq is served as int8, which has as many bits but rounds differently".into());
                "int8"
            }
            "int8" | "int4" | "bitsandbytes" | "bitsandbytes-nf4" | "bitsandbytes-fp4" => name.as_str(),
            "fp8" | "compressed-tensors" | "awq" | "gptq" | "marlin" => name.as_str(),
            "exl2" => return refuse("text-gen cannot read such checkpoints"),
            _ => return refuse("there is no such format"),
        };
        Ok(Some(format.into()))
    }

    fn kv_cache_dtype(&self, warnings: &mut Vec<String>) -> Result<Option<&'static str>, String> {
        let Some(name) = self.kv_cache_dtype.as_deref().map(str::to_ascii_lowercase) else { return Ok(None) };
        match name.as_str() {
            "auto" => Ok(None),
            "float16" => Ok(Some("float16")),
            "bfloat16" => Ok(Some("bfloat16")),
            "int8" | "int8_per_token_head" => Ok(Some("int8")),
            "fp8" | "fp8_e4m3" | "fp8_e4m3fn" | "fp8_e5m2" | "fp8_inc" | "fp8_ds_mla" | "fp8_per_token_head" => {
                warnings
                    .push(format!("--kv-cache-dtype {name} is served as int8, with a scale for each token and head"));
                Ok(Some("int8"))
            }
            _ => Err(format!(
                "--kv-cache-dtype {name} (or KV_CACHE_DTYPE) is not supported: the cache has no such type. Pass int8 \
                 or fp8 for 8 bits, or float16 or bfloat16 for 16, or leave it out"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::flags::flags;

    #[test]
    fn a_rope_factor_alone_means_linear() {
        for (line, kind, factor) in [
            ("", None, 1.0),
            ("--rope-factor 2.5", Some("linear"), 2.5),
            ("--rope-scaling Dynamic", Some("dynamic"), 1.0),
        ] {
            let model = flags(line).resolve(Vec::new()).unwrap().model;
            assert_eq!((model.rope_scaling.as_deref(), model.rope_factor), (kind, Some(factor)));
        }
    }

    #[test]
    fn every_8_bit_cache_is_int8_and_narrower_ones_are_refused() {
        let resolve = |name: &str| {
            let mut warnings = Vec::new();
            let dtype = flags(&format!("--kv-cache-dtype {name}")).model.kv_cache_dtype(&mut warnings);
            dtype.map(|dtype| (dtype, warnings.len()))
        };
        assert_eq!(resolve("auto"), Ok((None, 0)));
        assert_eq!(resolve("bfloat16"), Ok((Some("bfloat16"), 0)));
        assert_eq!(resolve("INT8"), Ok((Some("int8"), 0)));
        for name in ["fp8", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"] {
            assert_eq!(resolve(name), Ok((Some("int8"), 1)));
        }
        assert!(resolve("nvfp4").unwrap_err().starts_with("--kv-cache-dtype nvfp4 "));
    }

    #[test]
    fn formats_of_tgi_are_mapped_aloud_or_refused_by_name() {
        for (line, format, notes) in [
            ("", None, 0),
            ("--quantize false", None, 0),
            ("--quantize int8", Some("int8"), 0),
            ("--quantize INT4", Some("int4"), 0),
            ("--quantize fp8", Some("fp8"), 0),
            ("--quantize compressed-tensors", Some("compressed-tensors"), 0),
            ("--quantize --port 1", Some("bitsandbytes"), 0),
            ("--quantize GPTQ", Some("gptq"), 0),
            ("--quantize eetq", Some("int8"), 1),
            ("--quantize bitsandbytes-nf4", Some("bitsandbytes-nf4"), 0),
        ] {
            let mut warnings = Vec::new();
            let resolved = flags(line).model.quantize(&mut warnings).unwrap();
            assert_eq!((resolved.as_deref(), warnings.len()), (format, notes), "{line}");
        }
        for name in ["exl2", "x"] {
            let refusal = flags(&format!("--quantize={name}")).model.quantize(&mut Vec::new()).unwrap_err();
            assert!(refusal.starts_with(&format!("--quantize {name} ")));
        }
    }
}
