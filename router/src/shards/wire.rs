//! Translates between the scheduler's messages and the shard contract.

use std::collections::HashMap;

use text_gen_proto::{self as proto, RowFlag};

use super::{Inputs, span_of};
use crate::{
    scheduler::{BadResult, RequestId, Row, RowError, RowOutput, Sampled, Score, StateCopy, Step, StepResult},
    speculation::{Lookahead, Proposal},
};

/// `settings_of` gives a request's sampling and its trace context. `inputs_of` gives any inputs, and its adapter slot.
pub fn encode_step<'a>(
    step: Step,
    mut settings_of: impl FnMut(RequestId) -> (proto::Sampling, String),
    inputs_of: impl Fn(RequestId) -> Option<(&'a Inputs, u32)>,
    is_masked: impl Fn(RequestId) -> bool,
    lookahead_of: impl Fn(RequestId) -> Lookahead,
) -> proto::Step {
    let column = |field: fn(&Row) -> u32| pack(step.rows.iter().map(field));
    let flag = |set: bool, flag: RowFlag| if set { flag as u8 } else { 0 };
    let admissions = step.admissions.into_iter().map(|admission| {
        let (sampling, traceparent) = settings_of(admission.request);
        let (images, adapter_slot) =
            inputs_of(admission.request).map(|(it, slot)| (&it.images[..], slot)).unwrap_or_default();
        let images = images.iter().map(|image| {
            let span = span_of(&image.positions);
            proto::ImageSpan { start: span.start as u32, length: span.len() as u32, grid_width: image.grid_width }
        });
        proto::Admit {
            slot: admission.slot,
            tokens: pack(admission.tokens),
            prompt_length: admission.prompt_length as u32,
            sampling: Some(sampling),
            traceparent,
            adapter_slot,
            images: images.collect(),
        }
    });
    let lookaheads = (0..).zip(&step.rows).filter(|(_, row)| row.lookahead > 0).map(|(index, row)| {
        let Lookahead { chance_at_ends, min_chance } = lookahead_of(row.request);
        let [chance_at_zero, chance_at_one] = chance_at_ends.map(|chance| chance as f32);
        proto::Lookahead {
            row: index,
            count: row.lookahead as u32,
            chance_at_zero,
            chance_at_one,
            min_chance: min_chance as f32,
        }
    });
    let embeddings = |row: &Row| Some(inputs_of(row.request)?.0.embeddings(row.start..row.start + row.count));
    proto::Step {
        lookaheads: lookaheads.collect(),
        image_embeddings: Vec::from_iter(step.rows.iter().filter_map(embeddings).flatten()).concat().into(),
        id: step.id,
        admissions: admissions.collect(),
        block_edits: pack(
            step.block_edits.iter().flat_map(|edit| [edit.slot, edit.group as u32, edit.index as u32, edit.block]),
        ),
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
        draft_counts: if step.drafts.is_empty() { Vec::new() } else { column(|row| row.num_drafts as u32) },
        drafts: pack(step.drafts),
        restores: pack_copies(&step.restores),
        snapshots: pack_copies(&step.snapshots),
    }
}

/// Spreads a result over the rows of the step that it answers.
pub fn decode_result(result: proto::StepResult, rows: &[Row]) -> Result<StepResult, BadResult> {
    let step_id = result.step_id;
    let bad = |fault| BadResult { step_id, fault };
    let counts = token_counts(&result.token_counts, rows).ok_or(bad("has wrong token counts"))?;
    let column_bytes = 4 * counts.iter().sum::<usize>();
    if result.tokens.len() != column_bytes || result.logprobs.len() != column_bytes {
        return Err(bad("has the wrong number of tokens"));
    }
    let mut samples = unpack(&result.tokens)
        .zip(unpack(&result.logprobs))
        .map(|(id, bits)| Sampled { id, score: Score { logprob: f32::from_bits(bits), top: Vec::new() } });
    let output = |count| RowOutput { sampled: samples.by_ref().take(count).collect(), scores: Vec::new() };
    let mut outputs: Vec<_> = counts.into_iter().map(output).collect();
    for details in result.details {
        let output = outputs.get_mut(details.row as usize).ok_or(bad("has details of a row that was not sent"))?;
        for (sampled, top) in output.sampled.iter_mut().zip(details.top) {
            sampled.score.top = pairs(Some(top));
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

/// What the shards have proposed. It is only a guess, so what was not asked for is dropped.
pub fn decode_proposals(result: &proto::StepResult, rows: &[Row]) -> HashMap<RequestId, Proposal> {
    let decode = |proposal: &proto::Proposal| {
        let row = rows.get(proposal.row as usize)?;
        let probabilities = proposal.probabilities.iter().map(|&probability| f64::from(probability));
        let pairs = proposal.tokens.iter().copied().zip(probabilities).take(row.lookahead);
        let own: Proposal = pairs.take_while(|(_, probability)| (0.0..=1.0).contains(probability)).collect();
        (!own.is_empty()).then_some((row.request, own))
    };
    result.proposals.iter().filter_map(decode).collect()
}

/// How many tokens each row yielded, unless the column does not fit the rows.
fn token_counts(column: &[u8], rows: &[Row]) -> Option<Vec<usize>> {
    if column.is_empty() && rows.iter().all(|row| row.num_drafts == 0) {
        return Some(rows.iter().map(|row| usize::from(row.sample)).collect());
    }
    if column.len() != 4 * rows.iter().filter(|row| row.sample).count() {
        return None;
    }
    let mut counts = unpack(column).map(|count| count as usize);
    let count = |row: &Row| match row.sample {
        true => counts.next().filter(|count| (1..=row.num_drafts + 1).contains(count)),
        false => Some(0),
    };
    rows.iter().map(count).collect()
}

fn pairs(top: Option<proto::TopTokens>) -> Vec<(u32, f32)> {
    top.map_or_else(Vec::new, |top| top.ids.into_iter().zip(top.logprobs).collect())
}

fn pack(values: impl IntoIterator<Item = u32>) -> Vec<u8> {
    values.into_iter().flat_map(u32::to_le_bytes).collect()
}

fn pack_copies(copies: &[StateCopy]) -> Vec<u8> {
    pack(copies.iter().flat_map(|copy| [copy.group as u32, copy.source, copy.destination]))
}

fn unpack(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A chunk of a prompt, a decode with two drafts, and one with none.
    fn rows() -> Vec<Row> {
        let row = |slot, count, num_drafts, sample| Row {
            request: 0,
            slot,
            start: 9,
            count,
            num_drafts,
            lookahead: 0,
            sample,
            score: false,
        };
        vec![row(0, 5, 0, false), row(1, 3, 2, true), row(2, 1, 0, true)]
    }

    fn result(tokens: &[u32], counts: &[u32]) -> proto::StepResult {
        let (tokens, token_counts) = (pack(tokens.iter().copied()), pack(counts.iter().copied()));
        proto::StepResult { logprobs: vec![0; tokens.len()], tokens, token_counts, ..Default::default() }
    }

    #[test]
    fn drafts_are_counted_for_every_row_or_for_none() {
        let encode = |rows, drafts| {
            encode_step(
                Step { rows, drafts, ..Step::default() },
                |_| unreachable!(),
                |_| None,
                |_| false,
                |_| unreachable!(),
            )
        };
        let step = encode(rows(), vec![7, 8]);
        assert_eq!((step.counts, step.draft_counts, step.drafts), (pack([5, 3, 1]), pack([0, 2, 0]), pack([7, 8])));
        assert!(encode(rows()[2..].to_vec(), Vec::new()).draft_counts.is_empty());
    }

    #[test]
    fn edits_and_copies_name_their_group() {
        let step = Step {
            block_edits: vec![crate::scheduler::BlockEdit { slot: 1, group: 2, index: 3, block: 4 }],
            restores: vec![StateCopy { group: 5, source: 6, destination: 7 }],
            snapshots: vec![StateCopy { group: 5, source: 7, destination: 8 }],
            ..Step::default()
        };
        let step = encode_step(step, |_| unreachable!(), |_| None, |_| false, |_| unreachable!());
        assert_eq!([step.block_edits, step.restores, step.snapshots], [pack(1..=4), pack(5..=7), pack([5, 7, 8])]);
    }

    #[test]
    fn each_row_gets_the_tokens_that_it_yielded() {
        let top = [20, 21].map(|id| proto::TopTokens { ids: vec![id], logprobs: vec![-1.0] }).into();
        let details = vec![proto::RowDetails { row: 1, top, ..Default::default() }];
        let decoded = decode_result(proto::StepResult { details, ..result(&[7, 3, 4], &[2, 1]) }, &rows()).unwrap();
        let tokens = |output: RowOutput| output.sampled.into_iter().map(|token| (token.id, token.score.top)).collect();
        let tokens: Vec<Vec<_>> = decoded.rows.into_iter().map(Result::unwrap).map(tokens).collect();
        assert_eq!(tokens, [vec![], vec![(7, vec![(20, -1.0)]), (3, vec![(21, -1.0)])], vec![(4, vec![])]]);
    }

    #[test]
    fn token_counts_must_fit_the_rows_and_the_tokens() {
        let fault = |tokens, counts| decode_result(result(tokens, counts), &rows()).unwrap_err().fault;
        for counts in [&[][..], &[2], &[0, 1], &[4, 1], &[1, 2], &[1, 1, 1]] {
            assert_eq!(fault(&[1, 2], counts), "has wrong token counts", "{counts:?}");
        }
        assert_eq!(fault(&[1, 2], &[2, 1]), "has the wrong number of tokens");
    }
}
