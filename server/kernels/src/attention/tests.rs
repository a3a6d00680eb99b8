//! The Python tests hold attention to torch. These also run on an emulated processor.

use super::*;
use crate::{Isa, Sequence, cache::Storage, memory::Buffer};

const STORAGES: [[Storage; 2]; 4] =
    [[Storage::Float32; 2], [Storage::Float32, Storage::Int16], [Storage::Int16; 2], [Storage::Int8; 2]];

fn layer(num_heads: usize, num_kv_heads: usize, head_dim: usize, [keys, values]: [Storage; 2]) -> Attention {
    let layout = Layout { head_dim, keys, values };
    Attention {
        num_heads,
        num_kv_heads,
        layout,
        shares_kv: false,
        scale: 0.5,
        window: None,
        softcap: None,
        alibi_slopes: None,
        bidirectional_images: false,
        sinks: None,
        query_scaling: None,
        query_norm: None,
        key_norm: None,
        value_norm: None,
        placement: Placement { group: 0, pool: 0, offset: 0, size: 4 * num_kv_heads * layout.head_len() },
    }
}

fn batch_of<'a>(sequences: &[(Range<usize>, &'a [u32])]) -> Batch<'a> {
    let sequence = |(positions, tables): &(Range<usize>, &'a [u32])| Sequence {
        positions: positions.clone(),
        drafts: 0,
        tables,
        table_len: tables.len(),
    };
    Batch { sequences: sequences.iter().map(sequence).collect(), ..Batch::default() }
}

/// Its blocks start out with bits that are NaN as floats, and the most negative pairs as integers.
fn stale_pool(attention: &Attention, blocks: usize) -> [BlockPool; 1] {
    let mut pool = BlockPool::new(blocks, attention.placement.size).unwrap();
    pool.elements::<u32>().chunks_mut(2).for_each(|words| words.copy_from_slice(&[!0, 0x8000_8000]));
    [pool]
}

fn run(attention: &mut Attention, cpu: &mut Cpu, pools: &mut [BlockPool], batch: &Batch, qkv: &[f32]) -> Vec<f32> {
    let rows = batch.rows().count();
    let mut out = vec![0.0; rows * attention.num_heads * attention.layout.head_dim];
    let scratch = &mut Buffer::default();
    attention.run(
        Call { cpu, pools, batch, rows, operands: &[qkv], adapters: &[], only_for_logits: false, scratch },
        &mut out,
    );
    out
}

fn numbers(count: usize) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(0);
    (0..count).map(|_| random.next_u32() as f32 / (1u32 << 31) as f32 - 1.0).collect()
}

/// For a layer with one KV head.
fn attend_plainly(attention: &Attention, qkv: &[f32], position: usize, head: usize) -> Vec<f64> {
    let size = attention.layout.head_dim;
    let part =
        |position, head| qkv[position * attention.inputs() + head * size..][..size].iter().map(|&x| f64::from(x));
    let (mut sums, mut total) = (vec![0.0; size], 0.0);
    for seen in attention.visible(position) {
        let score: f64 = part(position, head).zip(part(seen, attention.num_heads)).map(|(a, b)| a * b).sum();
        let weight = (score * f64::from(attention.scale)).exp();
        sums.iter_mut().zip(part(seen, attention.num_heads + 1)).for_each(|(sum, value)| *sum += weight * value);
        total += weight;
    }
    sums.iter().map(|sum| sum / total).collect()
}

#[test]
fn a_prompt_is_right_and_has_the_same_bits_in_any_chunks_on_any_threads() {
    let (length, table) = (2 * SPAN + 50, &(0..18).rev().collect::<Vec<_>>()[..]);
    for (isa, storage) in Isa::available().into_iter().flat_map(|isa| STORAGES.map(|storage| (isa, storage))) {
        for window in [None, Some(SPAN + 9)] {
            let attention = &mut Attention { window, ..layer(3, 1, 21, storage) };
            let (width, qkv) = (attention.inputs(), numbers(length * attention.inputs()));
            let mut in_chunks = |threads, ends: &[usize]| {
                let (cpu, pools) = (&mut Cpu::new(isa, threads).unwrap(), &mut stale_pool(attention, 18));
                let chunks = ends.windows(2).flat_map(|ends| {
                    let batch = batch_of(&[(ends[0]..ends[1], table)]);
                    run(attention, cpu, pools, &batch, &qkv[ends[0] * width..ends[1] * width])
                });
                chunks.collect::<Vec<_>>()
            };
            let whole = in_chunks(1, &[0, length]);
            let ends = [0, 1, 17, SPAN - 1, SPAN, SPAN + 1, 2 * SPAN - 3, 2 * SPAN + 12, 2 * SPAN + 13, length];
            assert!(in_chunks(5, &ends) == whole, "{isa:?} {storage:?} {window:?}");

            let tolerance = match storage[1] {
                Storage::Float32 => 1e-6,
                Storage::Int16 => 5e-4,
                Storage::Int8 => 1e-2,
            };
            for (query, actual) in whole.chunks(21).enumerate().step_by(7) {
                let expected = attend_plainly(attention, &qkv, query / 3, query % 3);
                let is_close = actual.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() < tolerance);
                assert!(is_close, "{isa:?} {storage:?} {window:?} at {query}");
            }
        }
    }
}

#[test]
fn sequences_that_share_a_prefix_get_the_bits_that_they_get_alone() {
    // Each has the first so many blocks of the first sequence, its own blocks from there on, and a last chunk.
    let shapes = [(19, 600..601), (9, 300..303), (17, 545..546), (0, 530..531), (16, 512..514), (7, 270..271)];
    let tables: Vec<Vec<u32>> = (0..)
        .zip(&shapes)
        .map(|(own, (shared, _))| (0..19).map(|index| if index < *shared { index } else { 19 * own + index }).collect())
        .collect();
    let last: Vec<_> = shapes.iter().zip(&tables).map(|((_, last), table)| (last.clone(), &table[..])).collect();
    for (isa, storage) in Isa::available().into_iter().flat_map(|isa| STORAGES.map(|storage| (isa, storage))) {
        let attention = &mut Attention { sinks: Some(vec![0.5, 9.0, -1.0, 3.0]), ..layer(4, 2, 8, storage) };
        let (width, qkv) = (attention.inputs(), numbers(700 * attention.inputs()));
        let (cpu, pools) = (&mut Cpu::new(isa, 1).unwrap(), &mut stale_pool(attention, 19 * 6));
        let (mut rows, mut alone) = (Vec::new(), Vec::new());
        for (own, (positions, table)) in last.iter().enumerate() {
            let first = if own == 0 { 0 } else { shapes[own].0 as usize * BLOCK_SIZE };
            let of = |positions: &Range<usize>| &qkv[(own + positions.start) * width..(own + positions.end) * width];
            let out =
                run(attention, cpu, pools, &batch_of(&[(first..positions.end, table)]), of(&(first..positions.end)));
            alone.extend_from_slice(&out[(positions.start - first) * 32..]);
            rows.extend_from_slice(of(positions));
        }
        for threads in [1, 7] {
            let cpu = &mut Cpu::new(isa, threads).unwrap();
            assert!(run(attention, cpu, pools, &batch_of(&last), &rows) == alone, "{isa:?} {storage:?}");
        }
    }
}

#[test]
fn equal_numbers_do_not_overflow_the_integer_sums() {
    let table = &(0..8).collect::<Vec<_>>()[..];
    for (isa, head_dim) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 2), (isa, 512)]) {
        let attention = &mut layer(1, 1, head_dim, STORAGES[2]);
        // Every other key is the query's opposite, and its value must not count.
        let row = |position: usize| [3.0, [3.0, -3.0][position % 2], [-7.0, 7.0][position % 2]];
        let qkv: Vec<f32> = (0..SPAN).flat_map(row).flat_map(|number| vec![number; head_dim]).collect();
        let (cpu, pools) = (&mut Cpu::new(isa, 1).unwrap(), &mut stale_pool(attention, 8));
        let out = run(attention, cpu, pools, &batch_of(&[(0..SPAN, table)]), &qkv);
        assert!(out.iter().all(|value| (value + 7.0).abs() < 0.03), "{isa:?} {head_dim}");
    }
}

#[test]
fn a_shared_prefix_is_read_once() {
    let tables: Vec<Vec<u32>> = (0..8).map(|own| (0..16).chain([100 + own, 200 + own]).collect()).collect();
    let batch = batch_of(&tables.iter().map(|table| (559..560, &table[..])).collect::<Vec<_>>());
    let plan = Plan::new(&layer(32, 32, 64, STORAGES[2]), &batch, false, 2, 12);
    let read: usize = plan.ahead.iter().chain(&plan.finishing).map(|unit| unit.positions.len()).sum();
    assert_eq!(read, 512 + 8 * 48);
}

#[test]
fn one_long_stream_divides_among_64_threads() {
    let table = &(0..1024).collect::<Vec<_>>()[..];
    for (heads, kv_heads) in [(9, 3), (32, 32), (32, 8)] {
        for positions in [8000..8001, 8000..8005, 7872..8000, 7488..8000, 32_000..32_001] {
            let batch = batch_of(&[(positions.clone(), table)]);
            let plan = Plan::new(&layer(heads, kv_heads, 64, STORAGES[2]), &batch, false, 64, 12);
            // In products of a query and a key. Merging a partial result costs less than 16 of them.
            let cost = |unit: &Unit, merged| unit.queries.len() * (unit.positions.len() + 16 * merged);
            let (mut total, mut longest) = (0, 0);
            for (units, merged) in [(&plan.ahead, 0), (&plan.finishing, plan.tokens[0].ahead.len())] {
                let mut threads = [0; 64];
                for unit in (0..kv_heads).flat_map(|_| units) {
                    *threads.iter_mut().min().unwrap() += cost(unit, merged);
                }
                (total, longest) = (total + threads.iter().sum::<usize>(), longest + threads.iter().max().unwrap());
            }
            // The fewest tasks are the 96 of the first case, which take two turns.
            let least = if (kv_heads, positions.len(), positions.start) == (3, 1, 8000) { 0.55 } else { 0.7 };
            assert!(total as f64 > least * 64.0 * longest as f64, "{heads} {kv_heads} {positions:?} {total} {longest}");
        }
    }
}
