//! Products against plain references, on every instruction set at hand.

use half::bf16;

use crate::{Activation, Cpu, Element, Epilogue, Isa, Matrix, Norm, f16, matmul::Input};

/// Between -1 and 1, and mostly small.
fn numbers(count: usize, seed: u32) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed);
    (0..count).map(|_| (random.next_u32() as i32 as f32 / i32::MAX as f32).powi(3)).collect()
}

fn product<E: Element>(isa: Isa, weights: &[E], inputs: usize, x: &[f32]) -> Vec<f32> {
    let mut cpu = Cpu::new(isa, 2).unwrap();
    let rows: Vec<&[E]> = weights.chunks(inputs).collect();
    let epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };
    let matrix = Matrix::pack(&mut cpu, &rows, inputs, None, epilogue).unwrap();
    let mut out = vec![0.0; x.len() / inputs * rows.len()];
    matrix.multiply(&mut cpu, Input::plain(x.len() / inputs, x), None, &mut out);
    out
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
                assert_close(&product(isa, &weights, inputs, &x), &expected, isa);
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
