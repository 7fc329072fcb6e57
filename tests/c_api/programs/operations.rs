//! Checks the errors, then writes the same samples as operations.c to stdout.

mod isorand;

use isorand::{Error, Generator};
use std::io::Write;

fn check_errors() {
    let mut rng = Generator::new(1);
    let (mut reals, mut integers) = ([0.0; 3], [0; 5]);
    let length_error = |argument, length| Err(Error::SliceLength { argument, length });
    assert_eq!(rng.gamma_f32(-1.0, 1.0, &mut reals), Err(Error::Invalid));
    assert_eq!(rng.gamma_arrays_f32(&[1.0; 2], &[1.0], &mut reals), length_error("shape", 2));
    assert_eq!(rng.gamma_arrays_f32(&[1.0], &[], &mut reals), length_error("scale", 0));
    assert_eq!(rng.gamma_arrays_f32(&[1.0], &[f32::NAN], &mut reals), Err(Error::InvalidElement));
    assert_eq!(rng.multinomial_i64(2, 9, &[0.5; 2], &mut integers), length_error("out", 5));
    assert_eq!(rng.multinomial_i64(5, 9, &[], &mut integers), length_error("out", 5));
    assert_eq!(rng.multinomial_i64(0, 9, &[1.0], &mut integers), length_error("pvals", 1));
    assert_eq!(rng.multinomial_i64(usize::MAX, 9, &[], &mut []), Err(Error::Invalid));
    assert_eq!(rng.permutation_i64(&mut []), Ok(()));
    assert_eq!(rng.offset, 0);
    rng.offset = u64::MAX - 4;
    assert_eq!(rng.permutation_i64(&mut integers), Err(Error::Invalid));
    assert!(Error::InvalidElement.to_string().contains("invalid element"));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    check_errors();
    let mut parent = Generator::new(42).fold_in(-7i64 as u64);
    let [_, mut rng] = [parent.spawn(), parent.spawn()];
    let (mut reals, mut integers) = ([0.0; 8], [0; 152]);
    rng.gamma_f32(2.5, 0.1, &mut reals[..5])?;
    rng.gamma_arrays_f32(&[0.5, 1.0, 8.0], &[2.0], &mut reals[5..])?;
    rng.permutation_i64(&mut integers[..100])?;
    let logits = [0.0, 1.0, 2.0, 2.0, 1.0, 0.0];
    rng.categorical_logits_f32(3, &logits, 0.5, 2.0, 1.0, 0.0, &mut integers[100..140])?;
    rng.multinomial_i64(3, 1000, &[0.25, 0.25, 0.5], &mut integers[140..])?;
    let mut stdout = std::io::stdout();
    stdout.write_all(&reals.map(f32::to_ne_bytes).concat())?;
    stdout.write_all(&integers.map(i64::to_ne_bytes).concat())?;
    Ok(stdout.flush()?)
}
