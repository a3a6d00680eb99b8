//! Products on 16-bit integers against plain sums.

use half::bf16;

use super::{Int16Dots, SPAN};
use crate::{Activation, Cpu, Epilogue, Isa, Matrix, matmul::Input};

/// Between -1 and 1, and mostly small.
fn numbers(count: usize, seed: u32) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed);
    (0..count).map(|_| (random.next_u32() as i32 as f32 / i32::MAX as f32).powi(3)).collect()
}

fn narrow(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}

/// With each kind of dot product that the processor has, or None if it has none.
fn pack(threads: usize, weights: &[bf16], inputs: usize) -> Option<Vec<(Cpu, Matrix)>> {
    let mut packed = Vec::new();
    for isa in Isa::available() {
        for dots in Int16Dots::available(isa) {
            let mut cpu = Cpu { int16_dots: Some(dots), ..Cpu::new(isa, threads).unwrap().with_rounding(None) };
            let epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };
            let rows: Vec<_> = weights.chunks(inputs).collect();
            let matrix = Matrix::pack(&mut cpu, &rows, inputs, None, epilogue).unwrap();
            packed.push((cpu, matrix));
        }
    }
    (!packed.is_empty()).then_some(packed)
}

/// All kinds must agree.
fn multiply(packed: &mut [(Cpu, Matrix)], x: &[f32]) -> Vec<f32> {
    let mut results = packed.iter_mut().map(|(cpu, matrix)| {
        let rows = x.len() / matrix.inputs();
        let mut out = vec![0.0; rows * matrix.outputs()];
        matrix.multiply(cpu, Input::plain(rows, x), None, &mut out);
        out
    });
    let first = results.next().unwrap();
    for other in results {
        assert!(first.iter().zip(other).all(|(&a, b)| a == b || !a.is_finite() && !b.is_finite()));
    }
    first
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Each error is at most `tolerance` of the product of the two norms.
fn assert_close(actual: &[f32], x: &[f32], weights: &[bf16], inputs: usize, tolerance: f64) {
    let pairs = x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(move |weights| (x, weights)));
    for (index, (&actual, (x, weights))) in actual.iter().zip(pairs).enumerate() {
        let (x, weights) = (x.iter().map(|&x| f64::from(x)), weights.iter().map(|weight| weight.to_f64()));
        let expected: f64 = x.clone().zip(weights.clone()).map(|(x, weight)| x * weight).sum();
        let is_close = (f64::from(actual) - expected).abs() <= tolerance * norm(x) * norm(weights);
        assert!(is_close, "{inputs} inputs, output {index}: {actual} is not {expected}");
    }
}

#[test]
fn products_match_plain_sums_at_every_tile_height() {
    for (inputs, outputs) in [(1, 3), (53, 70), (256, 32), (549, 45)] {
        let (weights, x) = (narrow(&numbers(outputs * inputs, 1)), numbers(75 * inputs, 2));
        let Some(mut packed) = pack(1, &weights, inputs) else { return };
        let all = multiply(&mut packed, &x);
        assert_close(&all, &x, &weights, inputs, 5e-5);
        for rows in (1..=18).chain([25, 27, 32, 33, 36]) {
            assert_eq!(multiply(&mut packed, &x[..rows * inputs]), all[..rows * outputs], "{rows} rows");
        }
    }
}

#[test]
fn a_row_of_a_deep_product_is_the_same_in_any_batch_and_on_any_threads() {
    let (rows, inputs) = (101, 3301);
    let (weights, x) = (narrow(&numbers(70 * inputs, 1)), numbers(rows * inputs, 2));
    let in_batches = |threads, batch_rows: usize| {
        let mut packed = pack(threads, &weights, inputs)?;
        Some(x.chunks(batch_rows * inputs).flat_map(|x| multiply(&mut packed, x)).collect::<Vec<_>>())
    };
    let Some(one_by_one) = in_batches(1, 1) else { return };
    assert_close(&one_by_one, &x, &weights, inputs, 2e-5);
    for (threads, batch_rows) in [(1, rows), (9, 29), (2, 16)] {
        assert!(in_batches(threads, batch_rows).unwrap() == one_by_one);
    }
}

/// A first token has a few huge activations, beside which one rounding would lose the others.
#[test]
fn a_precise_row_keeps_small_inputs_beside_a_huge_one_and_is_the_same_in_any_batch() {
    let (rows, inputs, outputs) = (29, 549, 70);
    let (mut weights, mut x) = (numbers(outputs * inputs, 1), numbers(rows * inputs, 2));
    weights.iter_mut().step_by(inputs).for_each(|weight| *weight = 0.0);
    let (weights, small) = (narrow(&weights), x[13 * inputs..][..inputs].to_vec());
    x[13 * inputs] = 5000.0;
    for (mut cpu, matrix) in pack(3, &weights, inputs).unwrap_or_default() {
        let mut multiply = |x: &[f32], precise: &[usize]| {
            let mut out = vec![0.0; x.len() / inputs * outputs];
            matrix.multiply(&mut cpu, Input::plain(x.len() / inputs, x).with_precise_rows(precise), None, &mut out);
            out
        };
        let (alone, all) = (multiply(&x[13 * inputs..][..inputs], &[0]), multiply(&x, &[2, 13, 28]));
        assert_close(&alone, &small, &weights, inputs, 5e-5);
        assert_eq!(alone, all[13 * outputs..][..outputs]);
        assert_eq!(multiply(&x, &[])[14 * outputs..28 * outputs], all[14 * outputs..28 * outputs]);
    }
}

/// A sum is largest when the inputs are a multiple of the weights. These try every significand for its norm.
#[test]
fn no_sum_overflows_at_any_magnitude() {
    for count in [1, 2, 4, 5, 255, SPAN] {
        let row = |value: f32| (0..SPAN).map(move |step| if step < count { value } else { 0.0 });
        let weights =
            narrow(&(128..256).flat_map(|byte| row(byte as f32 * (-0.5f32).powi(byte % 9))).collect::<Vec<_>>());
        let x: Vec<_> = [1.0, -1.0, 0.0, 0.7, 1e30, -1e-25].into_iter().flat_map(row).collect();
        let Some(mut packed) = pack(1, &weights, SPAN) else { return };
        assert_close(&multiply(&mut packed, &x), &x, &weights, SPAN, 3e-4);
        // Twelve rows make a tile in which each of the six meets Winograd's sums.
        let x = [&x[SPAN..], &x, &x[..SPAN]].concat();
        assert_close(&multiply(&mut packed, &x), &x, &weights, SPAN, 3e-4);
    }
}

#[test]
fn what_is_not_finite_spoils_its_own_row_or_column_and_no_other() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let (mut weights, mut x) = (numbers(40 * 300, 1), numbers(3 * 300, 2));
        (weights[7 * 300 + 5], x[300 + 299]) = (bad, bad);
        let Some(mut packed) = pack(1, &narrow(&weights), 300) else { return };
        for (index, value) in multiply(&mut packed, &x).into_iter().enumerate() {
            assert_eq!(value.is_finite(), index / 40 != 1 && index % 40 != 7, "{bad}, output {index}");
        }
    }
}

#[test]
fn weights_are_read_back_exactly_unless_they_are_small_beside_their_span() {
    let inputs = 549;
    let mut weights = narrow(&numbers(45 * inputs, 1));
    weights[..inputs].fill(bf16::ZERO);
    (weights[2 * inputs], weights[3 * inputs + 300]) = (bf16::MAX, bf16::from_f32(-900.0));
    let Some(packed) = pack(2, &weights, inputs) else { return };
    let rows = || weights.chunks(inputs).enumerate();
    for (matrix, (row, weights)) in packed.iter().flat_map(|(_, matrix)| rows().map(move |row| (matrix, row))) {
        let mut out = vec![0.0; inputs];
        matrix.read_row(row, &mut out);
        for (out, weights) in out.chunks(SPAN).zip(weights.chunks(SPAN)) {
            // The scale follows the norm, unless one weight is over half of it.
            let largest = weights.iter().map(|weight| weight.to_f64().abs()).fold(0.0, f64::max);
            let bound = norm(weights.iter().map(|weight| weight.to_f64())).max(2.0 * largest);
            for (&actual, weight) in out.iter().zip(weights.iter().map(|weight| weight.to_f64())) {
                let most = if weight.abs() >= bound / 128.0 { 0.0 } else { bound / 32_768.0 };
                assert!((f64::from(actual) - weight).abs() <= most, "row {row}: {actual} is not {weight}");
            }
        }
    }
}
