//! Every way in which the survey can tell stent's e1000e from QEMU's, and why.

use super::differences::Difference;

pub const DIFFERENCES: &[Difference] = &[
    Difference {
        reason: "as `ethtool -t` demands, TXCW and TIDV read back and an address's reserved bits \
                 don't. CTRL can be read at its second offset",
        always: &[
            "e1000e ones {0x178: 0xc000ffff|0x3820: 0xffff|0x440: 0xffff}, none",
            "e1000e ones 0x54{0|1|2|3|4|5|6|7}{4|c}: 0x8003ffff, 0xffffffff",
            "e1000e ones 0x{4|5|6|7|8|9|a|b}{4|c}: 0x8003ffff, 0xffffffff",
            "e1000e {at rest|ones} 0x4: *, none",
        ],
        sometimes: &[],
    },
    Difference {
        reason: "a write sets neither a counter nor the wake-up status, and the RSS key ends after \
                 40 bytes",
        always: &[
            "e1000e ones {0x4058|0x5810|0x5ca8|0x5cac}: none, 0xffffffff",
            "e1000e ones 0x5c{b|c|d|e|f}{0|4|8|c}: none, 0xffffffff",
        ],
        sometimes: &[],
    },
    Difference {
        reason: "the counts of bytes take in a frame's tag and its CRC, as it is on a wire",
        always: &[],
        sometimes: &["e1000e {legacy|extended|split} {0x4088|0x4090|0x40c0|0x40c8}: 0x52, 0x4e"],
    },
    Difference {
        reason: "a TCP acknowledgement is a cause only while it is unmasked. With MSI-X, each would \
                 otherwise interrupt twice",
        always: &["e1000e {legacy|extended|split} causes: 0x80000083, 0x80020083"],
        sometimes: &[],
    },
    Difference {
        reason: "QEMU's throttling intervals outlast a reset",
        always: &[],
        sometimes: &[
            "a reset leaves e1000e at rest {0xc4|0xe8|0xec|0xf0|0xf4|0xf8}: none, 0xffff: none, yes",
        ],
    },
    Difference {
        reason: "later versions of QEMU also say that the link's partner can negotiate",
        always: &[],
        sometimes: &["e1000e phy 0.6: 0x18260005, 0x18260004"],
    },
];
