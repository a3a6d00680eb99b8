//! Turns the values of other servers' flags into ours.

use std::net::IpAddr;

use super::row::Conversion;

fn one<'a>(values: &[&'a str]) -> Result<&'a str, &'static str> {
    if let [value] = values { Ok(value) } else { Err("takes one value") }
}

/// As in vLLM, `8k` is 8,000 and `8K` is 8,192.
pub fn count(values: &[&str]) -> Conversion {
    let text = one(values)?.trim();
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1_048_576.0)];
    let scaled = units.into_iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let number = match scaled {
        Some((digits, unit)) => {
            digits.parse::<f64>().ok().filter(|it| it.is_finite()).map(|it| (it * unit).round() as i64)
        }
        None => text.parse().ok(),
    };
    match number {
        Some(1..) => Ok(number.map(|number| number.to_string())),
        Some(-1 | 0) => Ok(None),
        None if text.eq_ignore_ascii_case("auto") => Ok(None),
        _ => Err("must be a count, such as 8192 or 8K"),
    }
}

/// `--hostname` forgives a name, since containers set its variable. Nothing sets this flag by accident.
pub fn host(values: &[&str]) -> Conversion {
    let host = one(values)?;
    let is_address = host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    is_address.then(|| Some(host.to_owned())).ok_or("must be one IP address, such as 0.0.0.0, or localhost")
}

pub fn key(values: &[&str]) -> Conversion {
    one(values).map(|key| Some(key.to_owned())).map_err(|_| "takes one key. A proxy in front can accept several")
}

pub fn dtype(values: &[&str]) -> Conversion {
    Ok(match one(values)? {
        "auto" => None,
        "half" => Some("float16".into()),
        "float" => Some("float32".into()),
        other => Some(other.into()),
    })
}

/// vLLM's `bitsandbytes` has 4 bits and TGI's has 8, so it is not passed on.
pub fn quantization(values: &[&str]) -> Conversion {
    match one(values)?.trim_end_matches("_marlin") {
        format @ ("awq" | "gptq" | "fp8" | "compressed-tensors") => Ok(Some(format.into())),
        _ => Err(
            "takes awq, gptq, fp8 or compressed-tensors. A quantized checkpoint needs no flag, and --quantize int8 \
                  or int4 rounds one that is in floats",
        ),
    }
}

pub fn list(values: &[&str]) -> Conversion {
    Ok(Some(values.join(",")))
}

pub fn json_list(values: &[&str]) -> Conversion {
    let items: Vec<String> = serde_json::from_str(one(values)?).map_err(|_| "must be a JSON list of strings")?;
    Ok(Some(items.join(",")).filter(|_| !items.is_empty()))
}

/// With any other number, the whole model goes to the GPUs if there are some.
pub fn gpu_layers(values: &[&str]) -> Conversion {
    Ok((one(values)? == "0").then(|| "cpu".into()))
}
