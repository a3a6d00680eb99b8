//! Translates between the scheduler's messages and the shard contract.

use text_gen_proto::{self as proto, RowFlag};

use crate::scheduler::{BadResult, RequestId, Row, RowError, RowOutput, Sampled, Score, Step, StepResult};

/// `settings_of` gives a request's sampling and its trace context.
pub fn encode_step(
    step: Step,
    mut settings_of: impl FnMut(RequestId) -> (proto::Sampling, String),
    is_masked: impl Fn(RequestId) -> bool,
) -> proto::Step {
    let column = |field: fn(&Row) -> u32| pack(step.rows.iter().map(field));
    let flag = |set: bool, flag: RowFlag| if set { flag as u8 } else { 0 };
    let admissions = step.admissions.into_iter().map(|admission| {
        let (sampling, traceparent) = settings_of(admission.request);
        proto::Admit {
            slot: admission.slot,
            tokens: pack(admission.tokens),
            prompt_length: admission.prompt_length as u32,
            sampling: Some(sampling),
            traceparent,
        }
    });
    proto::Step {
        id: step.id,
        admissions: admissions.collect(),
        block_edits: pack(step.block_edits.iter().flat_map(|edit| [edit.slot, edit.index as u32, edit.block])),
        slots: column(|row| row.slot),
        starts: column(|row| row.start as u32),
        counts: column(|row| row.count as u32),
        flags: step
            .rows
            .iter()
            .map(|row| {
                flag(row.sample, RowFlag::Sample)
                    | flag(row.score, RowFlag::Score)
                    | flag(row.sample && is_masked(row.request), RowFlag::Masked)
            })
            .collect(),
    }
}

/// Spreads a result over the rows of the step that it answers.
pub fn decode_result(result: proto::StepResult, rows: &[Row]) -> Result<StepResult, BadResult> {
    let step_id = result.step_id;
    let bad = |fault| BadResult { step_id, fault };
    let column_bytes = 4 * rows.iter().filter(|row| row.sample).count();
    if result.tokens.len() != column_bytes || result.logprobs.len() != column_bytes {
        return Err(bad("has the wrong number of tokens"));
    }
    let mut samples = unpack(&result.tokens)
        .zip(unpack(&result.logprobs))
        .map(|(id, bits)| Sampled { id, score: Score { logprob: f32::from_bits(bits), top: Vec::new() } });
    let mut outputs: Vec<_> = rows
        .iter()
        .map(|row| RowOutput { sampled: row.sample.then(|| samples.next()).flatten(), scores: Vec::new() })
        .collect();
    for details in result.details {
        let output = outputs.get_mut(details.row as usize).ok_or(bad("has details of a row that was not sent"))?;
        if let Some(sampled) = &mut output.sampled {
            sampled.score.top = pairs(details.top);
        }
        let mut tops = details.prompt_top.into_iter();
        let scores = details.prompt_logprobs.into_iter().map(|logprob| Score { logprob, top: pairs(tops.next()) });
        output.scores = scores.collect();
    }
    let mut rows: Vec<_> = outputs.into_iter().map(Ok).collect();
    for proto::RowError { row, message, spoils_cache } in result.errors {
        let output = rows.get_mut(row as usize).ok_or(bad("fails a row that was not sent"))?;
        *output = Err(RowError { message, spoils_cache });
    }
    Ok(StepResult { step_id, rows })
}

fn pairs(top: Option<proto::TopTokens>) -> Vec<(u32, f32)> {
    top.map_or_else(Vec::new, |top| top.ids.into_iter().zip(top.logprobs).collect())
}

fn pack(values: impl IntoIterator<Item = u32>) -> Vec<u8> {
    values.into_iter().flat_map(u32::to_le_bytes).collect()
}

fn unpack(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}
