//! Mutated files must be refused, or give arrays that lie within them. None may panic.

use std::collections::HashMap;
use std::io::Cursor;

use ::safetensors::Dtype;
use anyhow::Result;
use fastrand::Rng;

use super::array::Element;
use super::vectors::Vectors;
use super::{Array, Header, npy, parse, safetensors};

const ROUNDS: u64 = 30_000;
const TOKENS: &str = r#"0 1 -1 6L 1e9 4294967296 9223372036854775808 18446744073709551615 18446744073709551616
    , : ( ) [ ] { } ' " \ é True null >f8 |u1 <U3 |S0 |O F4 BF16 'shape':(), "shape":[], "__metadata__":{},"#;

fn arrays(file: &[u8]) -> Result<Vec<Array>> {
    match parse(&mut Cursor::new(file), file.len() as u64)? {
        Header::Npy(array) => Ok(vec![array]),
        Header::Tensors(tensors) => tensors.names().iter().map(|name| tensors.array(name)).collect(),
        _ => anyhow::bail!("it has no arrays"),
    }
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..=bytes.len());
    let span = at..(at + rng.usize(..3)).min(bytes.len());
    let tokens: Vec<_> = TOKENS.split_whitespace().collect();
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 | 2 => bytes[span].fill(rng.u8(..)),
        3 => _ = bytes.drain(span),
        _ => _ = bytes.splice(span, tokens[rng.usize(..tokens.len())].bytes()),
    }
}

/// `wrap` makes a file with the right length field, so that most mutations reach the parser of the text.
fn fuzz(seed: u64, text: &[u8], wrap: impl Fn(&[u8]) -> Vec<u8>) {
    let (mut rng, mut accepted) = (Rng::with_seed(seed), 0);
    for round in super::rounds::rounds(ROUNDS) {
        let mut text = text.to_vec();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut text, &mut rng));
        let mut file = wrap(&text);
        (0..rng.u8(..8) / 7).for_each(|_| mutate(&mut file, &mut rng));
        let Ok(arrays) = arrays(&file) else { continue };
        accepted += u64::from(round < ROUNDS);
        for Array { element, shape, offset, .. } in arrays {
            let bytes =
                shape.iter().fold(element.bytes() as u128, |bytes, &it| bytes.saturating_mul(it.into()));
            assert!(u128::from(offset) + bytes <= file.len() as u128, "{}", file.escape_ascii());
        }
    }
    assert!((ROUNDS / 500..ROUNDS / 2).contains(&accepted), "{accepted} files were accepted");
}

fn npy_file(text: &[u8]) -> Vec<u8> {
    [npy::MARK, &[2, 0], &(text.len() as u32).to_le_bytes(), text, &[0; 24]].concat()
}

#[test]
fn mutated_npy_files() {
    fuzz(1, b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }  \n", npy_file);
}

#[test]
fn mutated_safetensors_files() {
    let tensors = [("keys", Dtype::I64, &[2][..]), ("rows", Dtype::F32, &[2, 3])];
    let (header, _) = safetensors::header(&tensors, HashMap::from([("a".into(), "b".into())])).unwrap();
    fuzz(2, &header[8..], |text| [&(text.len() as u64).to_le_bytes(), text, &[0; 40]].concat());
}

#[test]
fn mutated_word_vectors() {
    let (mut rng, mut accepted) = (Rng::with_seed(3), 0);
    for _ in super::rounds::rounds(ROUNDS) {
        let mut text = b"3 2\r\nthe 0.5 -1e-3\n. . . 1 2\n\nnew york\t3\t4\n"[5 * rng.usize(..2)..].to_vec();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut text, &mut rng));
        let Ok(mut vectors) = Vectors::open(&text[..]) else { continue };
        let (mut values, mut words) = (Vec::new(), 0);
        while let Ok(Some(_)) = vectors.next(&mut values) {
            (words, accepted) = (words + 1, accepted + 1);
            assert_eq!(values.len(), words * vectors.width, "{}", text.escape_ascii());
        }
    }
    assert!(accepted > ROUNDS / 2, "{accepted} words were accepted");
}

#[test]
fn npy_headers_of_other_writers_are_read() {
    for text in [
        r#"{"shape":(2,3),"fortran_order":False,"descr":"<f4"}"#,
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n",
        " { 'descr' : '=f4' ,\n'fortran_order' : False , 'shape' : ( 2 , 3 , ) } ",
    ] {
        let array = arrays(&npy_file(text.as_bytes())).unwrap().remove(0);
        assert_eq!((array.element, array.shape, array.is_big_endian), (Element::F32, vec![2, 3], false));
    }
}

#[test]
fn a_safetensors_length_that_starts_like_a_pickle_is_read() {
    let text = format!("{:640}", r#"{"w":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]}}"#);
    let file = [&640u64.to_le_bytes(), text.as_bytes(), &[0; 4]].concat();
    assert_eq!((&file[..2], arrays(&file).unwrap()[0].offset), (&[0x80, 2][..], 648));
}
