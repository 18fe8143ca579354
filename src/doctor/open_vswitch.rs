//! Asking the kernel about its Open vSwitch datapaths, which takes no privilege (Linux,
//! `include/uapi/linux/openvswitch.h`).

use std::io;

use stent_host::netlink::{GENERIC, Scope, ask, attribute, malformed, number};

const GENL_ID_CTRL: u16 = 0x10;
/// `CTRL_CMD_GETFAMILY` in version 1, and `CTRL_ATTR_FAMILY_NAME` with its length.
const GET_FAMILY: &[u8] = b"\x03\x01\0\0\x11\0\x02\0ovs_datapath\0\0\0\0";
const GENERIC_HEADER_BYTES: usize = 4;
const CTRL_ATTR_FAMILY_ID: u16 = 1;

/// `OVS_DP_CMD_GET` in version 2, for no interface in particular. Answers start likewise.
const GET_DATAPATH: &[u8] = b"\x03\x02\0\0\0\0\0\0";
const OVS_DP_ATTR_NAME: u16 = 1;
const OVS_DP_ATTR_USER_FEATURES: u16 = 5;
const OVS_DP_F_DISPATCH_UPCALL_PER_CPU: u32 = 1 << 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datapath {
    pub name: String,
    pub per_cpu_upcalls: bool,
}

/// Those of this network namespace.
pub(super) fn datapaths() -> io::Result<Vec<Datapath>> {
    let families = ask(Some(GENERIC), GENL_ID_CTRL, Scope::One, GET_FAMILY)?;
    let id = |answer: &Vec<u8>| {
        attribute(answer.get(GENERIC_HEADER_BYTES..)?, CTRL_ATTR_FAMILY_ID).map(number)
    };
    let family = families.first().and_then(id).ok_or_else(malformed)?;
    let answers = ask(Some(GENERIC), family as u16, Scope::All, GET_DATAPATH)?;
    let datapaths = answers.iter().map(|answer| datapath(answer));
    datapaths.collect::<Option<_>>().ok_or_else(malformed)
}

fn datapath(answer: &[u8]) -> Option<Datapath> {
    let attributes = answer.get(GET_DATAPATH.len()..)?;
    let name = attribute(attributes, OVS_DP_ATTR_NAME)?.strip_suffix(b"\0")?;
    let features = number(attribute(attributes, OVS_DP_ATTR_USER_FEATURES)?);
    Some(Datapath {
        name: String::from_utf8_lossy(name).into(),
        per_cpu_upcalls: features & OVS_DP_F_DISPATCH_UPCALL_PER_CPU != 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datapath_is_read_from_its_attributes() {
        let answer = |features| {
            let name = b"\x0f\0\x01\0ovs-system\0\0";
            let padding = b"\x04\0\x06\0";
            [
                GET_DATAPATH,
                name,
                padding,
                b"\x08\0\x05\0",
                &[features, 0, 0, 0],
            ]
            .concat()
        };
        for (features, per_cpu_upcalls) in [(0b0011, false), (0b1001, true)] {
            let name = "ovs-system".into();
            let expected = Datapath {
                name,
                per_cpu_upcalls,
            };
            assert_eq!(datapath(&answer(features)), Some(expected));
        }
        let whole = answer(0);
        assert!((0..whole.len()).all(|cut| datapath(&whole[..cut]).is_none()));
    }
}
