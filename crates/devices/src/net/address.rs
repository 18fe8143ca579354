//! Ethernet addresses.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{}", _0.map(|byte| format!("{byte:02x}")).join(":"))]
pub struct MacAddress(pub [u8; 6]);

#[derive(Debug, thiserror::Error)]
pub enum ParseMacError {
    #[error("`{0}` is not a MAC address; write six pairs of hex digits, as in 52:54:00:12:34:56")]
    Syntax(String),
    #[error(
        "a network card can't have the address {0}; make its first byte even and not all of it zero, as in 52:54:00:12:34:56"
    )]
    NotUnicast(MacAddress),
}

impl MacAddress {
    pub(crate) const BROADCAST: Self = Self([0xFF; 6]);

    pub(crate) fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

/// Takes a card's own address, with colons or, as Windows shows it, hyphens.
impl FromStr for MacAddress {
    type Err = ParseMacError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let byte = |pair: &str| {
            let is_hex = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| is_hex)
        };
        let bytes: Option<Vec<_>> = text.trim().split([':', '-']).map(byte).collect();
        match bytes.and_then(|bytes| bytes.try_into().ok()).map(Self) {
            None => Err(ParseMacError::Syntax(text.into())),
            Some(address) if address.is_multicast() || address.0 == [0; 6] => {
                Err(ParseMacError::NotUnicast(address))
            }
            Some(address) => Ok(address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_unicast_address_parses() {
        let address: MacAddress = "52-54-00-AB-cd-0F".parse().unwrap();
        assert_eq!(address.to_string(), "52:54:00:ab:cd:0f");
        for text in [
            "",
            "52:54:00:12:34",
            "52:54:00:12:34:56:78",
            "52:54:0:12:34:56",
            "52:54:+0:12:34:56",
        ] {
            assert!(
                matches!(text.parse::<MacAddress>(), Err(ParseMacError::Syntax(_))),
                "{text}"
            );
        }
        for text in ["01:00:5e:00:00:01", "00:00:00:00:00:00"] {
            assert!(matches!(
                text.parse::<MacAddress>(),
                Err(ParseMacError::NotUnicast(_))
            ));
        }
    }
}
