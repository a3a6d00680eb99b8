//! AMX's instructions in software, for tests on processors that lack them. It panics where a processor would fault.

use std::cell::RefCell;

use bytemuck::{cast, cast_mut};
use half::bf16;

use super::amx::{Config, Tiles};

#[derive(Debug, Clone, Copy)]
pub struct Model;

struct State {
    config: Config,
    registers: [[[u32; 16]; 16]; 8],
}

impl State {
    /// A register's rows, and the bytes of each.
    fn shape(&self, register: usize) -> (usize, usize) {
        assert!(self.config.rows[register] > 0, "register {register} is not configured");
        (self.config.rows[register].into(), self.config.row_bytes[register].into())
    }
}

thread_local!(static STATE: RefCell<Option<State>> = const { RefCell::new(None) });

fn with_state(work: impl FnOnce(&mut State)) {
    STATE.with_borrow_mut(|state| work(state.as_mut().expect("the registers are not configured")));
}

impl Tiles for Model {
    unsafe fn zero<const REGISTER: usize>(self) {
        with_state(|state| {
            state.shape(REGISTER);
            state.registers[REGISTER] = [[0; 16]; 16];
        });
    }

    unsafe fn add_byte_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        with_state(|state| {
            let ((rows, bytes), (quads, weight_bytes)) = (state.shape(SUMS), state.shape(WEIGHTS));
            assert!(SUMS != INPUTS && SUMS != WEIGHTS && INPUTS != WEIGHTS);
            assert!(state.shape(INPUTS) == (rows, 4 * quads) && weight_bytes == bytes);
            let registers = &mut state.registers;
            for (row, column) in (0..rows).flat_map(|row| (0..bytes / 4).map(move |column| (row, column))) {
                for quad in 0..quads {
                    let inputs: [i8; 4] = cast(registers[INPUTS][row][quad]);
                    let weights: [u8; 4] = cast(registers[WEIGHTS][quad][column]);
                    let dot: i32 =
                        inputs.iter().zip(weights).map(|(&x, weight)| i32::from(x) * i32::from(weight)).sum();
                    registers[SUMS][row][column] = registers[SUMS][row][column].wrapping_add_signed(dot);
                }
            }
        });
    }

    unsafe fn configure(self, config: &Config) {
        assert!(size_of::<Config>() == 64 && config.palette == 1 && config.reserved == [0; 15]);
        for (register, (&rows, &bytes)) in config.rows.iter().zip(&config.row_bytes).enumerate() {
            assert!(rows <= 16 && bytes <= 64 && (rows == 0) == (bytes == 0) && (register < 8 || rows == 0));
        }
        STATE.set(Some(State { config: *config, registers: [[[0; 16]; 16]; 8] }));
    }

    unsafe fn release(self) {
        STATE.set(None);
    }

    unsafe fn load<const TO: usize>(self, from: &[u8], stride: usize) {
        with_state(|state| {
            let (rows, bytes) = state.shape(TO);
            for (row, to) in state.registers[TO][..rows].iter_mut().enumerate() {
                cast_mut::<_, [u8; 64]>(to)[..bytes].copy_from_slice(&from[row * stride..][..bytes]);
            }
        });
    }

    unsafe fn store<const FROM: usize>(self, to: &mut [u8], stride: usize) {
        with_state(|state| {
            let (rows, bytes) = state.shape(FROM);
            for (row, &from) in state.registers[FROM][..rows].iter().enumerate() {
                to[row * stride..][..bytes].copy_from_slice(&cast::<_, [u8; 64]>(from)[..bytes]);
            }
        });
    }

    /// The even steps and the odd ones have a sum each, and these are added at the end.
    unsafe fn add_product<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(self) {
        with_state(|state| {
            let ((rows, bytes), (pairs, weight_bytes)) = (state.shape(SUMS), state.shape(WEIGHTS));
            assert!(SUMS != INPUTS && SUMS != WEIGHTS && INPUTS != WEIGHTS);
            assert!(state.shape(INPUTS) == (rows, 4 * pairs) && weight_bytes == bytes);
            let registers = &mut state.registers;
            for (row, column) in (0..rows).flat_map(|row| (0..bytes / 4).map(move |column| (row, column))) {
                let mut sums = [0.0f32; 2];
                for (&inputs, weights) in registers[INPUTS][row].iter().zip(&registers[WEIGHTS][..pairs]) {
                    let (inputs, weights): ([bf16; 2], [bf16; 2]) = (cast(inputs), cast(weights[column]));
                    sums = [0, 1].map(|odd| sums[odd] + inputs[odd].to_f32() * weights[odd].to_f32());
                }
                let sum: &mut f32 = cast_mut(&mut registers[SUMS][row][column]);
                *sum += sums[0] + sums[1];
            }
        });
    }
}
