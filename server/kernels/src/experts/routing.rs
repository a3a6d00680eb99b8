//! How a row chooses its experts. `text_gen.layers.moe.Routing` explains the fields.

use crate::{
    Activation, Fields,
    math::{exp, max, sum},
    simd::Simd,
};

/// An expert with its weight, or while choosing, an expert or a group with its score.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    pub index: usize,
    pub value: f32,
}

pub struct Routing {
    pub top_k: usize,
    softmax: bool,
    choice_bias: Option<Vec<f32>>,
    groups: usize,
    top_groups: usize,
    renormalize: bool,
    factor: f32,
    expert_scales: Option<Vec<f32>>,
}

impl Routing {
    pub fn new(fields: &Fields, experts: usize) -> Result<Self, String> {
        let vector = |name: &str| match fields.get::<Option<&[f32]>>(name)? {
            Some(values) if values.len() != experts => Err(format!("`{name}` is not one value for each expert")),
            values => Ok(values.map(<[f32]>::to_vec)),
        };
        let (top_k, groups, top_groups): (usize, usize, usize) =
            (fields.get("top_k")?, fields.get("groups")?, fields.get("top_groups")?);
        let are_groups_whole = (1..=groups).contains(&top_groups) && experts.is_multiple_of(groups);
        if !are_groups_whole || !(1..=experts / groups * top_groups).contains(&top_k) {
            return Err(format!("cannot choose {top_k} of {experts} experts in {top_groups} of {groups} groups"));
        }
        Ok(Self {
            top_k,
            softmax: fields.get::<&str>("scoring")? == "softmax",
            choice_bias: vector("choice_bias")?,
            groups,
            top_groups,
            renormalize: fields.get("renormalize")?,
            factor: fields.get("factor")?,
            expert_scales: vector("expert_scales")?,
        })
    }

    /// Fills `chosen`, best first. `spare` is twice as long as `logits`.
    #[inline(always)]
    pub fn choose<S: Simd>(&self, simd: S, logits: &[f32], spare: &mut [f32], chosen: &mut [Choice]) {
        let (scores, biased) = spare.split_at_mut(logits.len());
        scores.copy_from_slice(logits);
        if self.softmax {
            let largest = max(logits);
            for score in &mut *scores {
                *score = exp(simd, *score - largest);
            }
            let total = sum(scores);
            scores.iter_mut().for_each(|score| *score /= total);
        } else {
            Activation::Sigmoid.apply(simd, scores);
        }
        biased.copy_from_slice(scores);
        if let Some(bias) = &self.choice_bias {
            biased.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
        }
        if self.top_groups < self.groups {
            self.hide_other_groups(biased);
        }
        keep_best(biased.iter().copied(), chosen);

        let total = chosen.iter().map(|choice| scores[choice.index]).sum::<f32>();
        // Sigmoid scores may all underflow.
        let divisor = if self.renormalize { total + 1e-20 } else { 1.0 };
        for Choice { index, value } in chosen {
            let own_scale = self.expert_scales.as_ref().map_or(1.0, |scales| scales[*index]);
            *value = scores[*index] / divisor * self.factor * own_scale;
        }
    }

    fn hide_other_groups(&self, scores: &mut [f32]) {
        let size = scores.len() / self.groups;
        let two_best = |group: &[f32]| {
            let mut best = [Choice::default(); 2];
            keep_best(group.iter().copied(), &mut best);
            best[0].value + best[1].value
        };
        let mut kept = vec![Choice::default(); self.top_groups];
        keep_best(scores.chunks_exact(size).map(two_best), &mut kept);
        for (index, group) in scores.chunks_exact_mut(size).enumerate() {
            if kept.iter().all(|choice| choice.index != index) {
                group.fill(f32::NEG_INFINITY);
            }
        }
    }
}

/// Of equal values the earlier comes first. The indices are distinct even if some values are NaN.
fn keep_best(values: impl Iterator<Item = f32>, best: &mut [Choice]) {
    let last = best.len() - 1;
    for (index, value) in values.enumerate() {
        if index <= last || value > best[last].value {
            let mut place = index.min(last);
            while place > 0 && value > best[place - 1].value {
                best[place] = best[place - 1];
                place -= 1;
            }
            best[place] = Choice { index, value };
        }
    }
}
