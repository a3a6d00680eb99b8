//! The kernel of each subclass of `text_gen.layers.ops.Operation`.

use crate::{Fields, Kernel};

pub fn kernel(operation: &str, fields: &Fields) -> Result<Box<dyn Kernel>, String> {
    Ok(match operation {
        "Heads" => Box::new(crate::attention::Attention::new(fields)?),
        "Convolution" => Box::new(crate::convolution::Convolution::new(fields)?),
        "GroupNorm" => Box::new(crate::group_norm::GroupNorm::new(fields)?),
        "GroupSquares" => Box::new(crate::group_norm::GroupSquares::new(fields)?),
        "MergeImages" => Box::new(crate::images::MergeImages::new(fields)?),
        "MoE" => Box::new(crate::experts::MoE::new(fields)?),
        "HeadLinear" => Box::new(crate::latent::HeadLinear::new(fields)?),
        "LatentHeads" => Box::new(crate::latent::LatentAttention::new(fields)?),
        "Scan" => Box::new(crate::scan::Scan::new(fields)?),
        "SpanNorm" => Box::new(crate::scaling::SpanNorm::new(fields)?),
        "SpanSquares" => Box::new(crate::scaling::SpanSquares::new(fields)?),
        "StoredScale" => Box::new(crate::scaling::StoredScale::new(fields)?),
        _ => return Err(format!("no kernel for the operation {operation}")),
    })
}
