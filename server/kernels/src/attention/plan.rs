//! Divides a step's attention into tasks. The division changes no bit of the result.
//!
//! As a rule, a task takes some queries of one sequence through all their spans. Two kinds of span are computed ahead
//! of that, into partial results that it only has to merge: those that several sequences share, so that they are read
//! once, and those of a sequence with too few queries to give every thread work.

use std::ops::Range;

use super::{Attention, SPAN, SPAN_BLOCKS};
use crate::{BLOCK_SIZE, Batch, memory::Line};

/// A task reads a span from memory once for up to this many tiles.
pub const MOST_TILES: usize = 8;
/// Reading a position from memory takes about as long as its products with this many queries.
const READ_COST: usize = 8;
/// Tasks are cut for each thread to have this many, and spans are computed ahead where it would have under half of that.
const TASKS_PER_THREAD: usize = 8;
const MOST_PARTIAL_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Token {
    pub row: usize,
    pub position: usize,
    /// The keys that it sees. Neither end is before that of an earlier token of its sequence.
    pub visible: Range<usize>,
    /// The spans that are computed ahead.
    pub ahead: Range<usize>,
    /// The number of its first partial result. The rest follow by head, and within a head by span.
    first_partial: usize,
}

impl Token {
    #[inline(always)]
    pub fn partial(&self, head: usize, span: usize) -> usize {
        self.first_partial + head * self.ahead.len() + span - self.ahead.start
    }
}

/// A task for each KV head.
pub struct Unit<'a> {
    pub table: &'a [u32],
    /// Counted through `Plan::tokens`, and within a token through the heads that share a KV head.
    pub queries: Range<usize>,
    /// The keys that it reads.
    pub positions: Range<usize>,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub tokens: Vec<Token>,
    pub ahead: Vec<Unit<'a>>,
    pub finishing: Vec<Unit<'a>>,
    pub partials: usize,
}

/// A sequence with some token whose output is needed.
struct Member<'a> {
    table: &'a [u32],
    /// Of `Plan::tokens`.
    tokens: Range<usize>,
    /// What any of them sees.
    seen: Range<usize>,
    /// The blocks of whole spans that it might share.
    prefix: &'a [u32],
    /// How many spans it shares with the member before it.
    common: usize,
}

impl<'a> Plan<'a> {
    pub fn new(attention: &Attention, batch: &Batch<'a>, only_for_logits: bool, threads: usize, tile: usize) -> Self {
        let (mut plan, group) = (Self::default(), attention.group());
        let mut members = plan.gather(attention, batch, only_for_logits, MOST_TILES * tile / 2);
        let mut room = MOST_PARTIAL_BYTES / (attention.partial_lines() * size_of::<Line>() * attention.num_heads);
        let shared = find_shared(&mut members, &mut room);

        let queries = |tokens: &Range<usize>| tokens.start * group..tokens.end * group;
        let work: usize = members.iter().map(|own| own.seen.len() * (own.tokens.len() * group + READ_COST)).sum();
        let task_cost = work * attention.num_kv_heads / (threads * TASKS_PER_THREAD);
        let per_task = |positions: usize| (task_cost / (positions.max(1) * tile)).clamp(1, MOST_TILES) * tile;

        for span in 0..shared.iter().copied().max().unwrap_or(0) {
            for run in members.chunk_by(|_, next| next.common > span).filter(|run| run.len() > 1) {
                let tokens = run[0].tokens.start..run[run.len() - 1].tokens.end;
                plan.ahead.extend(cut(run[0].table, queries(&tokens), positions_of(span), per_task(SPAN)));
            }
        }
        for (Member { table, tokens, seen, .. }, shared) in members.into_iter().zip(shared) {
            let (queries, rest) = (queries(&tokens), seen.start.max(shared * SPAN)..seen.end);
            let (spans, least_cost) = (spans_of(&rest), rest.len() * (queries.len().min(tile) + READ_COST));
            let mut ahead = seen.start / SPAN..spans.start;
            if threads > 1 && spans.len() > 1 && least_cost > 2 * task_cost && tokens.len() * spans.len() <= room {
                (room, ahead.end) = (room - tokens.len() * spans.len(), spans.end);
                for span in spans {
                    let positions = overlap(&positions_of(span), &rest);
                    plan.ahead.extend(cut(table, queries.clone(), positions, per_task(SPAN)));
                }
                let per_task = (queries.len() * attention.num_kv_heads / threads).clamp(1, tile);
                plan.finishing.extend(cut(table, queries, 0..0, per_task));
            } else {
                for Unit { queries, .. } in cut(table, queries, 0..0, per_task(rest.len())) {
                    let [first, last] = [queries.start, queries.end - 1].map(|query| &plan.tokens[query / group]);
                    let positions = overlap(&(first.visible.start..last.visible.end), &rest);
                    plan.finishing.push(Unit { table, queries, positions });
                }
            }
            for token in &mut plan.tokens[tokens] {
                (token.ahead, token.first_partial) = (ahead.clone(), plan.partials);
                plan.partials += attention.num_heads * ahead.len();
            }
        }
        // A thread then goes through the spans of the same queries, which it prepares once.
        plan.ahead.sort_by_key(|unit| (unit.queries.start, unit.queries.end));
        plan
    }

    /// Lists the tokens, with sequences that have a common prefix next to each other.
    ///
    /// A sequence with more than `few` queries has enough work for each read, and shares nothing. Nor does one whose
    /// window has left a block behind, as that entry of its table is stale.
    fn gather(
        &mut self,
        attention: &Attention,
        batch: &Batch<'a>,
        only_for_logits: bool,
        few: usize,
    ) -> Vec<Member<'a>> {
        let (mut tokens, mut members, mut first_row) = (Vec::new(), Vec::new(), 0);
        for sequence in &batch.sequences {
            let (first, table) = (tokens.len(), sequence.table(attention.placement.group));
            let rows = (first_row..).zip(sequence.positions.clone());
            let needed = rows.filter(|&(row, _)| !only_for_logits || batch.needs_logits_in(row..row + 1));
            tokens.extend(needed.map(|(row, position)| {
                let visible = attention.visible_to(batch, row, position);
                Token { row, position, visible, ahead: 0..0, first_partial: 0 }
            }));
            first_row += sequence.positions.len();
            if let own @ [earliest, ..] = &tokens[first..] {
                let seen = earliest.visible.start..own[own.len() - 1].visible.end;
                let may_share = own.len() * attention.group() <= few && seen.start < BLOCK_SIZE;
                let prefix = &table[..if may_share { sequence.positions.start / SPAN * SPAN_BLOCKS } else { 0 }];
                members.push(Member { table, tokens: first..tokens.len(), seen, prefix, common: 0 });
            }
        }
        let last_blocks = |member: &Member<'a>| member.prefix.iter().skip(SPAN_BLOCKS - 1).step_by(SPAN_BLOCKS);
        members.sort_by(|a, b| last_blocks(a).cmp(last_blocks(b)));
        for member in &mut members {
            let first = self.tokens.len();
            self.tokens.extend_from_slice(&tokens[member.tokens.clone()]);
            member.tokens = first..self.tokens.len();
        }
        members
    }
}

/// How many spans each member shares with some other, as far as there is `room` for a token's partial results.
fn find_shared(members: &mut [Member], room: &mut usize) -> Vec<usize> {
    let sharers = members.iter().filter(|member| !member.prefix.is_empty());
    let most = *room / sharers.map(|member| member.tokens.len()).sum::<usize>().max(1);
    let mut shared = vec![0; members.len()];
    for index in 1..members.len() {
        let [before, own] = [index - 1, index].map(|index| members[index].prefix.as_chunks::<SPAN_BLOCKS>().0);
        let common = before.iter().zip(own).take(most).take_while(|(a, b)| a == b).count();
        (members[index].common, shared[index], shared[index - 1]) = (common, common, shared[index - 1].max(common));
    }
    *room -= members.iter().zip(&shared).map(|(member, spans)| member.tokens.len() * spans).sum::<usize>();
    shared
}

fn cut(table: &[u32], queries: Range<usize>, positions: Range<usize>, size: usize) -> impl Iterator<Item = Unit<'_>> {
    let end = queries.end;
    queries.step_by(size).map(move |start| Unit {
        table,
        queries: start..end.min(start + size),
        positions: positions.clone(),
    })
}

#[inline(always)]
pub fn positions_of(span: usize) -> Range<usize> {
    span * SPAN..(span + 1) * SPAN
}

#[inline(always)]
pub fn spans_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / SPAN..positions.end.div_ceil(SPAN)
}

#[inline(always)]
pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
