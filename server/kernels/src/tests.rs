//! Products against plain references, on every instruction set at hand.

use std::array::from_fn;

use half::bf16;

use crate::{
    Activation, Bits, Cpu, Element, Epilogue, Isa, Matrix, Norm, f16,
    matmul::Input,
    memory::Buffer,
    quantized::{GROUP, put_row, round_group},
    simd::{Simd, dispatch},
};

/// Between -1 and 1, and mostly small.
fn numbers(count: usize, seed: u32) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed);
    (0..count).map(|_| (random.next_u32() as i32 as f32 / i32::MAX as f32).powi(3)).collect()
}

fn product<E: Element>(isa: Isa, weights: &[E], inputs: usize, bits: Option<Bits>, x: &[f32]) -> Vec<f32> {
    let mut cpu = Cpu::new(isa, 2).unwrap();
    let rows: Vec<&[E]> = weights.chunks(inputs).collect();
    let epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };
    let matrix = Matrix::pack(&mut cpu, &rows, inputs, bits, epilogue).unwrap();
    let mut out = vec![0.0; x.len() / inputs * rows.len()];
    matrix.multiply(&mut cpu, Input::plain(x.len() / inputs, x), None, &mut out);
    out
}

fn plain_dot(isa: Isa, weights: &[f32], bits: Bits, x: &[f32]) -> f32 {
    let mut buffer = Buffer::default();
    let lines = buffer.lines(x.len().div_ceil(GROUP));
    let x_scale = put_row(lines, 1, 0, x);
    let mut total = 0.0;
    for (weights, x) in weights.chunks(GROUP).zip(bytemuck::cast_slice::<_, [i16; GROUP]>(lines)) {
        let (scale, levels) = round_group(&from_fn(|k| weights.get(k).copied().unwrap_or(0.0)), bits);
        let sum: i32 = levels.iter().zip(x).map(|(&level, &x)| i32::from(level) * i32::from(x)).sum();
        total = dispatch!(isa, |simd| simd.fma(sum as f32, scale.to_f32(), total));
    }
    total * x_scale
}

#[test]
fn quantized_products_equal_the_plain_reference_to_the_bit_whatever_the_batch() {
    let shapes = (1..=13).map(|rows| (rows, 70, 37)).chain([(1, 1, 1), (110, 32, 65), (30, 5000, 3)]);
    for (rows, inputs, outputs) in shapes {
        let (weights, x) = (numbers(outputs * inputs, 1), numbers(rows * inputs, 2));
        let mean =
            |k| weights[k..].iter().step_by(inputs).map(|&w: &f32| f64::from(w.abs())).sum::<f64>() / outputs as f64;
        for bits in [Bits::Four, Bits::Eight] {
            let scale = |k| if bits == Bits::Four { bf16::from_f32(mean(k) as f32).to_f32() } else { 1.0 };
            let scales: Vec<f32> = (0..inputs).map(scale).collect();
            let evened: Vec<f32> =
                weights.iter().zip(scales.iter().cycle()).map(|(weight, scale)| weight / scale).collect();
            let scaled: Vec<f32> = x.iter().zip(scales.iter().cycle()).map(|(x, scale)| x * scale).collect();
            for isa in Isa::available() {
                let dots = |x| evened.chunks(inputs).map(move |weights| plain_dot(isa, weights, bits, x));
                let expected: Vec<f32> = scaled.chunks(inputs).flat_map(dots).collect();
                assert_eq!(product(isa, &weights, inputs, Some(bits), &x), expected, "{isa:?}, {bits:?}, {rows} rows");
            }
        }
    }
}

fn assert_close(actual: &[f32], expected: &[f32], isa: Isa) {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{isa:?}: {actual:?} is not {expected:?}");
}

#[test]
fn float_products_match_plain_sums() {
    fn check<E: Element>() {
        let (inputs, mut weights) = (70, vec![E::zeroed(); 37 * 70]);
        E::narrow(&numbers(weights.len(), 1), &mut weights);
        for rows in 1..=13 {
            let x = numbers(rows * inputs, 2);
            let dot = |x: &[f32], weights: &[E]| x.iter().zip(weights).map(|(x, weight)| x * weight.widen()).sum();
            let dots = |x| weights.chunks(inputs).map(move |weights| dot(x, weights));
            let expected: Vec<f32> = x.chunks(inputs).flat_map(dots).collect();
            for isa in Isa::available() {
                assert_close(&product(isa, &weights, inputs, None, &x), &expected, isa);
            }
        }
    }
    check::<f32>();
    check::<f16>();
    check::<bf16>();
}

#[test]
fn a_row_of_a_deep_gated_product_is_the_same_in_any_batch_and_on_any_threads() {
    let (rows, inputs, outputs) = (101, 1601, 70);
    let (weights, x) = (numbers(2 * outputs * inputs, 1), numbers(rows * inputs, 2));
    let norm = Norm { weight: numbers(inputs, 3), bias: None, epsilon: 1e-5, centered: false };
    for isa in Isa::available() {
        let multiply = |threads, batch_rows| {
            let mut cpu = Cpu::new(isa, threads).unwrap();
            let epilogue = Epilogue { bias: None, activation: Activation::Silu, gated: true };
            let weights: Vec<&[f32]> = weights.chunks(inputs).collect();
            let matrix = Matrix::pack(&mut cpu, &weights, inputs, None, epilogue).unwrap();
            let mut out = vec![0.0; rows * outputs];
            for (values, out) in x.chunks(batch_rows * inputs).zip(out.chunks_mut(batch_rows * outputs)) {
                matrix.multiply(
                    &mut cpu,
                    Input::plain(values.len() / inputs, values).with_norm(Some(&norm)),
                    None,
                    out,
                );
            }
            out
        };
        let one_by_one = multiply(1, 1);
        assert!(one_by_one.iter().any(|&value| value > 1.0));
        assert!(multiply(3, rows) == one_by_one && multiply(2, 29) == one_by_one, "{isa:?}");
    }
}

#[test]
fn the_largest_values_do_not_overflow_and_a_nan_stays_in_its_row() {
    let x = [[1e30; 64], [0.0; 64], [f32::NAN; 64], [-1.0; 64]].concat();
    for isa in Isa::available() {
        for bits in [Bits::Four, Bits::Eight] {
            let out = product(isa, &[[1.0f32; 64], [0.0; 64]].concat(), 64, Some(bits), &x);
            assert!((out[0] / 64e30 - 1.0).abs() < 0.005 && (out[6] / -64.0 - 1.0).abs() < 0.005, "{out:?}");
            assert_eq!([out[1], out[2], out[3], out[7]], [0.0; 4]);
            assert!(out[4].is_nan() && out[5].is_nan());
        }
    }
}

#[test]
fn the_search_leaves_less_error_than_scaling_by_the_largest_weight() {
    let (mut searched, mut plain) = (0.0, 0.0);
    for weights in numbers(1000 * GROUP, 3).as_chunks::<GROUP>().0 {
        let (scale, levels) = round_group(weights, Bits::Four);
        let peak = weights.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
        let step = bf16::from_f32(peak / -8.0).to_f32();
        for (weight, level) in weights.iter().zip(levels) {
            searched += (weight - scale.to_f32() * f32::from(level)).powi(2);
            plain += (weight - step * (weight / step).round().clamp(-8.0, 7.0)).powi(2);
        }
    }
    assert!(searched < 0.9 * plain, "{searched} against {plain}");
}
