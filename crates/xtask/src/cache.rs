//! Downloads and builds that outlive a checkout.
//!
//! An entry is a directory named after a hash of its recipe. It is built under a lock and appears
//! by a rename, so concurrent and interrupted runs never see half of one. Nothing changes it later.

use std::env;
use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::{process, workspace};

/// How long an unused entry stays once its recipe has changed.
const GRACE: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The directory that holds the entries.
fn directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let directory = if let Some(chosen) = variable("STENT_CACHE") {
        chosen.into()
    } else if let Some(caches) = variable("XDG_CACHE_HOME") {
        Path::new(&caches).join("stent")
    } else if let Some(home) = variable("HOME") {
        Path::new(&home).join(".cache/stent")
    } else {
        workspace::target()?.join("cache")
    };
    Ok(path::absolute(directory)?)
}

/// Returns the entry for `recipe`, first calling `build` on an empty directory if there is none.
///
/// The recipe is all that the result depends on, the paths of other entries included.
pub fn entry(
    name: &str,
    recipe: impl Hash,
    activity: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    entry_in(&directory()?.join(name), recipe, activity, build)
}

/// Builds a crate's program with these options to `cargo install`, and returns its path.
pub fn program(name: &str, options: &str) -> Result<PathBuf> {
    let install = format!(
        "install {name} {options} --debug --quiet --no-track --config=profile.dev.debug=false"
    );
    let entry = entry(name, &install, &format!("building {name}"), |entry| {
        let scratch = tempfile::tempdir_in(entry)?;
        let mut cargo = workspace::cargo();
        cargo.args(install.split_whitespace());
        cargo.arg("--root").arg(entry);
        process::output(cargo.arg("--target-dir").arg(scratch.path())).map(drop)
    })?;
    Ok(entry.join("bin").join(name))
}

fn entry_in(
    versions: &Path,
    recipe: impl Hash,
    activity: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let entry = versions.join(format!("{:016x}", hasher.finish()));

    let lock = fs::create_dir_all(versions)
        .and_then(|()| File::create(entry.with_extension("lock")))
        .with_context(|| {
            let versions = versions.display();
            format!("can't write to {versions}; set STENT_CACHE to a writable directory")
        })?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            let waiting = format!("waiting for another run that is {activity}");
            process::with_progress(&waiting, || Ok(lock.lock()?))?;
        }
        other => other?,
    }
    lock.set_modified(SystemTime::now())?;

    if !entry.exists() {
        remove_unused(versions);
        remove_partial(&entry);
        // A killed run's programs may still be writing to its directory, so each run has its own.
        let partial = entry.with_extension(format!("partial-{}", std::process::id()));
        fs::create_dir(&partial)?;
        process::with_progress(activity, || build(&partial))?;
        fs::rename(&partial, &entry)?;
    }
    Ok(entry)
}

/// Frees the space of builds that didn't finish. The caller holds the entry's lock.
fn remove_partial(entry: &Path) {
    let siblings = entry.parent().and_then(|parent| fs::read_dir(parent).ok());
    for sibling in siblings.into_iter().flatten().flatten() {
        let path = sibling.path();
        if path.is_dir() && path.with_extension("") == entry {
            let _ = fs::remove_dir_all(path);
        }
    }
}

/// Frees the space of old versions of an entry. A lock file's time says when it was last used.
fn remove_unused(versions: &Path) {
    for version in fs::read_dir(versions).into_iter().flatten().flatten() {
        let path = version.path();
        let unused = fs::metadata(path.with_extension("lock"))
            .and_then(|lock| lock.modified())
            .is_ok_and(|used| used.elapsed().is_ok_and(|age| age > GRACE));
        // Renamed first, so that an interrupted removal is not taken for an entry.
        let doomed = path.with_extension("partial");
        if unused && path.is_dir() && fs::rename(&path, &doomed).is_ok() {
            let _ = fs::remove_dir_all(doomed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};
    use std::thread;

    use anyhow::bail;

    use super::*;

    #[test]
    fn concurrent_runs_build_an_entry_once() {
        let versions = tempfile::tempdir().unwrap();
        let builds = AtomicU32::new(0);
        let fetch = || {
            let entry = entry_in(versions.path(), "recipe", "building", |entry| {
                builds.fetch_add(1, Ordering::Relaxed);
                Ok(fs::write(entry.join("file"), "whole")?)
            });
            assert_eq!(fs::read(entry.unwrap().join("file")).unwrap(), b"whole");
        };
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(fetch))));
        assert_eq!(builds.into_inner(), 1);
    }

    #[test]
    fn a_broken_build_leaves_nothing_for_the_next() {
        let versions = tempfile::tempdir().unwrap();
        entry_in(versions.path(), "recipe", "building", |entry| {
            fs::write(entry.join("half"), "")?;
            bail!("interrupted")
        })
        .unwrap_err();
        let entry = entry_in(versions.path(), "recipe", "building", |_| Ok(())).unwrap();
        assert_eq!(fs::read_dir(entry).unwrap().count(), 0);
        let entry_and_lock = 2;
        assert_eq!(fs::read_dir(&versions).unwrap().count(), entry_and_lock);
    }

    #[test]
    fn a_new_recipe_evicts_only_entries_long_unused() {
        let versions = tempfile::tempdir().unwrap();
        let fetch = |recipe| entry_in(versions.path(), recipe, "building", |_| Ok(())).unwrap();
        let [old, recent] = [1, 2].map(fetch);
        let lock = File::open(old.with_extension("lock")).unwrap();
        lock.set_modified(SystemTime::now() - 2 * GRACE).unwrap();
        let new = fetch(3);
        assert!(!old.exists() && recent.exists() && new.exists());
    }
}
