//! Settings that are one of a few words.

use std::fmt;
use std::str::FromStr;

use stent_sandbox::Policy;

use super::value::{is_not, scalars};
use crate::Error;

/// Declares an enum whose variants print as their first word, and parse from any, in any case.
macro_rules! choice {
    (
        $(#[$about:meta])*
        $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal $(| $other:literal)*,)+ }
        $($more:item)*
    ) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)+
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let is = |word: &str| word.eq_ignore_ascii_case(text.trim());
                $(if is($word) $(|| is($other))* {
                    return Ok(Self::$variant);
                })+
                let words = [$($word),+].join("` or `");
                Err(is_not(text, &format!("a choice here; use `{words}`")))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => $word,)+
                })
            }
        }

        scalars!($name { $($more)* });
    };
}

choice! {
    /// What a guest's reboot does. It parses from `restart` and `stop`.
    #[derive(Default)]
    OnReboot {
        /// The machine resets and boots again, in the same process.
        #[default]
        Restart = "restart",
        /// The VM ends with [`Exit::Rebooted`](crate::Exit::Rebooted).
        Stop = "stop",
    }
}

choice! {
    /// A storage controller. It parses from `scsi` and `sata`.
    Bus {
        /// virtio-scsi, the fast one. Windows needs the vioscsi driver for it.
        Scsi = "scsi",
        /// AHCI, which any guest can drive. It takes 30 drives.
        Sata = "sata",
    }
}

choice! {
    /// What kind of network card a guest sees. It parses from `virtio` and `e1000e`.
    #[derive(Default)]
    NetModel {
        /// The fast one. Windows needs the NetKVM driver for it.
        #[default]
        Virtio = "virtio",
        /// Intel's 82574L, which Windows drives by itself.
        E1000e = "e1000e",
    }
}

choice! {
    /// A disk's logical and physical sectors. It parses from `512n`, `512e` and `4Kn`.
    SectorSize {
        /// Both have 512 bytes.
        Native512 = "512n",
        /// Logical ones of 512 bytes in physical ones of 4,096, as a file has by default.
        Emulated512 = "512e",
        /// Both have 4,096 bytes. SATA does not take this.
        Native4K = "4Kn",
    }
}

choice! {
    /// What keeps other hosts from writing to a disk. It parses from `auto` and `external`.
    #[derive(Default)]
    Fencing {
        /// stent does. It reserves a whole LUN, and accepts lvmlockd's exclusive activation and a
        /// file's locks. It refuses any other storage that it can see other hosts reach.
        #[default]
        Auto = "auto",
        /// Something else does, such as a cluster manager.
        External = "external",
    }

    fn is_automatic(&self) -> bool {
        *self == Self::Auto
    }
}

choice! {
    /// What happens when the host fails a disk's request. It parses from `pause-when-full`, `pause`
    /// and `report`.
    OnError {
        /// Like [`Self::Pause`] if the host is out of space or quota, and else like [`Self::Report`].
        PauseWhenFull = "pause-when-full",
        /// The VM pauses with [`Pause::Disk`](crate::Pause::Disk), and tries the request again when it
        /// is resumed.
        Pause = "pause",
        /// The guest gets an error.
        Report = "report",
    }
}

choice! {
    /// What time the real-time clock starts at. It parses from `utc` and `local`.
    #[derive(Default)]
    Rtc {
        /// What Linux expects.
        #[default]
        Utc = "utc",
        /// The time in the host's zone, which Windows expects.
        Local = "local",
    }
}

choice! {
    /// What a guest gets from a model-specific register that KVM doesn't know. It parses from `fault`
    /// and `ignore`. Either way, each vCPU's first use of the register is logged.
    #[derive(Default)]
    UnknownMsrs {
        /// A general protection fault, as on a processor that lacks the register.
        #[default]
        Fault = "fault",
        /// It reads as zero, and a write does nothing.
        Ignore = "ignore",
    }
}

choice! {
    /// What becomes of a system call that a VM's thread has no need of. It parses from `on`, `strict`
    /// and `off`.
    ///
    /// Only the threads that stent starts are confined. Your allocator, `tracing` subscriber and panic
    /// hook run on them too, and there they can write to what is open but open nothing.
    Sandbox {
        /// It fails, and the kernel logs it. This is the command's default.
        On = "on" | "true" | "yes",
        /// The whole process dies of `SIGSYS`.
        Strict = "strict",
        /// It runs. This is the library's default.
        Off = "off" | "false" | "no",
    }
}

/// No method of [`Sandbox`], as the policy is no part of the public interface.
pub fn sandbox_policy(sandbox: Sandbox) -> Policy {
    match sandbox {
        Sandbox::On => Policy::Refuse,
        Sandbox::Strict => Policy::Kill,
        Sandbox::Off => Policy::Allow,
    }
}
