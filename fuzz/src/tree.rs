//! Damage to CBOR and JSON that leaves them readable, so that it reaches the code behind the parser.

use ciborium::Value;
use stent_devices::state::{Saved, decode};

use crate::Input;

/// Changes a few values, but none within the fields that are `spared`.
pub fn damage_cbor(input: &mut Input<'_>, bytes: &[u8], spared: &[&str]) -> Vec<u8> {
    let mut value = decode(bytes).unwrap();
    damage(input, &mut value, spared);
    Saved::of(&value).unwrap().0
}

pub fn damage_json(input: &mut Input<'_>, bytes: &[u8]) -> Vec<u8> {
    let mut value = serde_json::from_slice(bytes).unwrap();
    damage(input, &mut value, &[]);
    serde_json::to_vec(&value).unwrap_or_default()
}

fn damage(input: &mut Input<'_>, value: &mut Value, spared: &[&str]) {
    change(input, value, spared);
    while input.one_in(3) {
        change(input, value, spared);
    }
}

fn change(input: &mut Input<'_>, value: &mut Value, spared: &[&str]) {
    match value {
        Value::Map(fields) if !fields.is_empty() => {
            let index = input.index(fields.len());
            let (key, field) = &mut fields[index];
            if key.as_text().is_some_and(|key| spared.contains(&key)) {
                return;
            }
            match input.byte() {
                255 => _ = fields.remove(index),
                224.. if key.is_integer() => change(input, key, spared),
                _ => change(input, field, spared),
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let index = input.index(items.len());
            match input.byte() {
                248.. => items.truncate(index),
                240.. if items.len() < 300 => {
                    items.extend(vec![items[index].clone(); input.pick(&[1, 2, 300])]);
                }
                _ => change(input, &mut items[index], spared),
            }
        }
        Value::Array(items) => items.resize(input.pick(&[1, 2, 300]), input.number().into()),
        Value::Bytes(bytes) => match decode(bytes) {
            // One state within another.
            Ok(mut inner @ Value::Map(_)) => {
                change(input, &mut inner, spared);
                *bytes = Saved::of(&inner).unwrap().0;
            }
            _ if input.one_in(8) => bytes.resize(input.index(2 * bytes.len().min(8192) + 2), 0),
            _ => (0..4).for_each(|_| input.damage(2, bytes)),
        },
        Value::Bool(flag) => *flag ^= true,
        Value::Text(text) => *text = String::from_utf8_lossy(input.bytes(12)).into(),
        Value::Integer(old) => *old = input.near(i128::from(*old).cast_unsigned() as u64).into(),
        _ => *value = input.number().into(),
    }
}
