//! Giving a guest that arrives the machine that it left, whatever has been edited for its next start.
//!
//! A blueprint holds the settings that the guest ran with. They come from a peer or a snapshot, so
//! they choose the hardware and nothing of the host. Each file, tap, bridge and port is taken from
//! the destination's own settings, or from the [`record`] in the VM's directory.

mod cards;
mod drives;
mod record;

use std::path::{self, Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::backends::Attachment;
use super::blueprint::unfit;
use super::{Blueprint, Machine, desktop};
use crate::spec::{self, Spec};
use crate::{Config, Display, Error, Vnc};
use record::Trust;

/// Keeps a peer from working out the token of a record that it has not been sent.
static SALT: LazyLock<Uuid> = LazyLock::new(Uuid::new_v4);

/// Snapshots hold it, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Carried {
    /// A `vm.toml`.
    settings: String,
    directory: Option<String>,
    /// Names the record that was made with it.
    token: [u8; 16],
    /// For each card that has a tap.
    attachments: Vec<Option<Attachment>>,
}

/// What a guest ran with, as far as it can be known here.
struct Past<'a> {
    was: Spec,
    /// If `was` comes from the record.
    trust: Option<Trust>,
    carried: &'a Carried,
    own: &'a Config,
}

impl Machine {
    pub(super) fn carried(&self) -> Option<Carried> {
        let running = self.running();
        let settings = running.spec.to_table().ok()?.to_string();
        Some(Carried {
            token: token(&settings),
            settings,
            directory: running.directory.map(|it| it.to_string_lossy().into()),
            attachments: self.backends.attachments().collect(),
        })
    }
}

fn token(settings: &str) -> [u8; 16] {
    Uuid::new_v5(&SALT, settings.as_bytes()).into_bytes()
}

impl Blueprint {
    /// The settings for this guest's machine on a host that has `config`.
    pub fn shape(&self, config: Config) -> Result<Config, Error> {
        let own = &config;
        self.check_uuid(own.spec.uuid.unwrap_or_default().into_bytes())?;
        let Some(past) = self.carried.as_ref().and_then(|it| Past::read(it, own)) else {
            return Ok(config);
        };
        let mut settings = own.clone();
        settings.spec = settings.spec.with_hardware_of(&past.was);
        past.show_screen(&mut settings);
        past.dedicate_cores(&mut settings);
        past.find_boot_files(&mut settings)?;
        settings.spec.disks = past.disks()?;
        settings.spec.cdroms = past.cdroms()?;
        settings.spec.nets = past.cards()?;

        let kept = differences(own, &settings);
        if !kept.is_empty() {
            tracing::info!(
                "the guest keeps the `{}` that it was running with, which the settings here don't \
                 have; those take effect at its next cold start",
                kept.join("`, `")
            );
        }
        settings.close_unused();
        Ok(settings)
    }
}

impl<'a> Past<'a> {
    /// Gives nothing for the settings of a later release. The destination's own must then do.
    fn read(carried: &'a Carried, own: &'a Config) -> Option<Self> {
        let told = spec::parse(&carried.settings, "the guest's settings".as_ref());
        let told = told.inspect_err(|error| {
            let error = stent_host::text::printable(&error.to_string());
            tracing::warn!("the guest needs the settings here to be those that it had: {error}");
        });
        let told = told.ok()?;
        let (was, trust) = match record::read(own, carried.token) {
            Some((mut recorded, trust)) => {
                recorded.cmdline = told.cmdline;
                (recorded, Some(trust))
            }
            None => (told, None),
        };
        Some(Self {
            was,
            trust,
            carried,
            own,
        })
    }

    /// Whether the file that the guest `had` is the one that the settings here name as `own`. Each
    /// side may have its own copy of the directory.
    fn is_same(&self, had: &Path, own: &Path) -> bool {
        let moved = || {
            let inside = had.strip_prefix(self.carried.directory.as_ref()?).ok()?;
            Some(self.own.directory.as_ref()?.join(inside))
        };
        path::absolute(own).is_ok_and(|own| own == had || Some(own) == moved())
    }

    /// Whether the record vouches for a file of `was`, and it is here.
    fn is_recorded(&self, had: &Path) -> bool {
        (self.trust.as_ref()).is_some_and(|trust| trust.covers(had) && had.exists())
    }

    fn show_screen(&self, settings: &mut Config) {
        let screen = desktop::screen_size(&self.was);
        settings.spec.display = match screen == desktop::screen_size(&self.own.spec) {
            true if self.own.spec.kernel.is_some() == self.was.kernel.is_some() => {
                self.own.spec.display
            }
            _ => Some(Display(screen)),
        };
        if screen.is_none() && matches!(settings.spec.vnc, Some(Vnc(Some(_)))) {
            (settings.spec.vnc, settings.spec.display) = (None, Some(Display(None)));
        }
    }

    /// A guest on dedicated cores may have MWAIT, and can't then do without them.
    fn dedicate_cores(&self, settings: &mut Config) {
        if self.was.dedicated_cores && !settings.spec.dedicated_cores && self.trust.is_some() {
            settings.spec.dedicated_cores = true;
            settings.spec.pin_vcpus.clone_from(&self.was.pin_vcpus);
            settings.spec.pin_io.clone_from(&self.was.pin_io);
        }
    }

    /// The file that the guest `had`, if it is known here, and otherwise the host's `own`.
    fn find(&self, had: &Option<PathBuf>, own: &Option<PathBuf>) -> Option<PathBuf> {
        match (had, own) {
            (Some(had), Some(path)) if self.is_same(had, path) => own.clone(),
            (Some(path), _) if self.is_recorded(path) => had.clone(),
            (None, _) if self.trust.is_some() => None,
            _ => own.clone(),
        }
    }

    /// What the guest's next reboot needs.
    fn find_boot_files(&self, settings: &mut Config) -> Result<(), Error> {
        let (was, own) = (&self.was, &self.own.spec);
        let needed = |key, had: &Option<PathBuf>, own| {
            let found = had.as_ref().map(|path| {
                (self.find(had, own)).ok_or_else(|| unknown(key, path, &format!("--{key} PATH")))
            });
            found.transpose()
        };
        settings.spec.kernel = needed("kernel", &was.kernel, &own.kernel)?;
        settings.spec.initrd = needed("initrd", &was.initrd, &own.initrd)?;
        if settings.spec.kernel != own.kernel {
            settings.spec.kernel_file = Default::default();
        }
        if settings.spec.initrd != own.initrd {
            settings.spec.initrd_file = Default::default();
        }
        settings.spec.cmdline = was.cmdline.clone().filter(|_| was.kernel.is_some());
        if was.kernel.is_some() {
            settings
                .spec
                .firmware
                .take_if(|path| path != Path::new(AUTO));
            return Ok(());
        }
        // The firmware's code and variables travel with the guest, so the usual ones will do.
        let named = was.firmware.clone().filter(|path| path != Path::new(AUTO));
        let suits = own.kernel.is_none() && own.secure_boot == was.secure_boot;
        let found = self.find(&named, &own.firmware.clone().filter(|_| suits));
        settings.spec.firmware = found.or_else(|| Some(AUTO.into()));
        settings.spec.uefi_vars = self.find(&was.uefi_vars, &own.uefi_vars);
        let template = own.uefi_vars_template.clone().filter(|_| suits);
        settings.spec.uefi_vars_template = self.find(&was.uefi_vars_template, &template);
        Ok(())
    }
}

const AUTO: &str = "auto";

/// For a thing of the guest's that nothing here vouches for.
fn unknown(kind: &str, name: &Path, flag: &str) -> Error {
    let name =
        stent_host::text::printable(&stent_host::text::shorten(&name.to_string_lossy(), 500));
    unfit(format_args!(
        "it has the {kind} {name}, which the settings here don't name; add `{flag}` for it, and it \
         goes where the guest had it"
    ))
}

/// For each of the guest's things, the one here that stands for it. Each of the `rules` in turn pairs
/// those that are left.
fn pair(had: usize, own: usize, rules: &[&dyn Fn(usize, usize) -> bool]) -> Vec<Option<usize>> {
    let mut pairs = vec![None; had];
    let mut free = Vec::from_iter(0..own);
    for rule in rules {
        for (index, pair) in pairs.iter_mut().enumerate().filter(|(_, it)| it.is_none()) {
            let found = free.iter().position(|&own| rule(index, own));
            *pair = found.map(|position| free.remove(position));
        }
    }
    pairs
}

/// The keys that differ, once both spell out what they leave to stent.
fn differences(own: &Config, shaped: &Config) -> Vec<String> {
    let [own, shaped] = [own, shaped].map(|settings| {
        let mut settings = settings.clone();
        settings.spec.memory = Some(settings.spec.memory());
        settings
            .spec
            .firmware
            .take_if(|path| path == Path::new(AUTO));
        drives::spell_out(&mut settings);
        cards::spell_out(&mut settings);
        settings.spec.to_table().unwrap_or_default()
    });
    let mut keys = Vec::from_iter(own.keys().chain(shaped.keys()).cloned());
    keys.retain(|key| own.get(key) != shaped.get(key));
    keys.sort();
    keys.dedup();
    keys
}
