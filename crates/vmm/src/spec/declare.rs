//! How a key is declared, and what follows from its declaration.

/// Declares the keys of one table of `vm.toml`. Each is
///
/// ```text
/// /// The method's documentation.
/// "key" field or descriptor: Type = default, fn(Argument) => Owner, flag;
/// ```
///
/// - `Type` is a [`Field`](super::field::Field), which knows how it is read and written, and which
///   paths it holds.
/// - `or descriptor` adds a field for a descriptor that may stand for the value.
/// - `= default` is for one that is not the type's own.
/// - `fn(Argument)` gives the builder a method with the field's name.
/// - `=> Owner, flag` is for the VM's own keys: see [`Owner`] and [`Flag`].
macro_rules! keys {
    (
        $(#[$about:meta])*
        struct $spec:ident in $builder:ident $place:tt {
            $(
                $(#[$doc:meta])*
                $key:literal $field:ident $(or $descriptor:ident)?: $type:ty $(= $default:expr)?
                $(, fn($argument:ty))? $(=> $owner:ident, $flag:expr)?;
            )+
        }
    ) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $spec {
            $($(#[$doc])* pub $field: $type, $(pub $descriptor: Option<DescriptorId>,)?)+
        }

        impl Default for $spec {
            fn default() -> Self {
                Self {
                    $($field: keys!(@default $($default)?), $($descriptor: None,)?)+
                }
            }
        }

        impl Section for $spec {
            const KEYS: &[&str] = &[$($key),+];
            const FLAGS: &[Flag] = &[$($(Flag { key: $key, owner: Owner::$owner, ..$flag },)?)+];

            fn fields(&mut self) -> Vec<(&'static str, &mut dyn Field)> {
                vec![$(($key, &mut self.$field)),+]
            }

            fn copy(&mut self, key: &str, from: &Self) {
                $(if key == $key {
                    self.$field.clone_from(&from.$field);
                    $(self.$descriptor = from.$descriptor;)?
                })+
            }
        }

        impl $builder {
            $(keys!(@method [$(#[$doc])*] $place $field [$($descriptor)?] $($argument)?);)+
        }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@method $doc:tt $place:tt $field:ident $descriptor:tt) => {};
    (@method [$($doc:tt)*] ($($place:tt)+) $field:ident [$($descriptor:ident)?] $argument:ty) => {
        $($doc)*
        pub fn $field(mut self, value: $argument) -> Self {
            let spec = &mut self $($place)+;
            spec.$field.assign(value);
            $(spec.$descriptor = None;)?
            self
        }
    };
}

pub(super) use keys;

/// Whose value counts when a running guest comes to another host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    /// It is part of the machine, and travels with the guest. It must name nothing of the host.
    Guest,
    Host,
    /// The guest's, where the host has no word of its own.
    Either,
}

/// How the command offers a key.
pub struct Flag {
    pub key: &'static str,
    pub kind: FlagKind,
    pub heading: &'static str,
    pub value_name: &'static str,
    pub help: &'static str,
    pub(super) owner: Owner,
}

/// What follows a flag.
#[derive(Clone, Copy)]
pub enum FlagKind {
    /// Nothing, `=on` or `=off`.
    Switch,
    Path,
    Text,
    /// Text that may start with a hyphen.
    AnyText,
    /// One more drive or card, each time that the flag is given.
    Device,
}

impl FlagKind {
    pub(super) const fn flag(
        self,
        heading: &'static str,
        value_name: &'static str,
        help: &'static str,
    ) -> Flag {
        Flag {
            key: "",
            kind: self,
            heading,
            value_name,
            help,
            owner: Owner::Host,
        }
    }
}

pub(super) const fn switch(heading: &'static str, help: &'static str) -> Flag {
    FlagKind::Switch.flag(heading, "on|off", help)
}

pub(super) const fn file(heading: &'static str, help: &'static str) -> Flag {
    FlagKind::Path.flag(heading, "FILE", help)
}
