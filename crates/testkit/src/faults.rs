//! A kill, ENOSPC or EIO at the Nth host write of a real process, for every N.
//!
//! `strace -e inject` counts each call of each thread apart, so it never reaches a thread's first
//! write if another's came before. This traces the process itself, with one count for all threads.
//! It works under the strict sandbox. It can't see writes through io_uring, which only the guest's
//! own requests use, nor through a mapping, nor those of child processes.
//!
//! A kill loses nothing that the host has cached, so it says nothing of a loss of power.

#![expect(unsafe_code, reason = "ptrace has no safe wrapper here")]

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem};

use libc::{c_int, c_long, c_uint, pid_t, user_regs_struct};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGKILL, just before the write.
    Kill,
    /// That one write does nothing, and fails.
    NoSpace,
    Io,
}

/// A system call that changes a file, a device or a directory.
#[derive(Clone, Debug)]
pub struct HostWrite {
    pub call: &'static str,
    /// The descriptor's file, or else the call's first path as it was given.
    pub path: PathBuf,
    pub thread: String,
}

/// A fault that waits for one write.
pub struct Trap {
    pub fault: Fault,
    /// From 1.
    pub nth: usize,
    lasts: bool,
    counts: Box<dyn Fn(&HostWrite) -> bool + Send>,
}

/// A trap in a running process. Dropping it lets the process go.
pub struct Armed {
    process: pid_t,
    is_over: Arc<AtomicBool>,
    tracer: Option<JoinHandle<Option<HostWrite>>>,
}

/// Calls `attempt` with each fault at the first write, the second and so on, until it says that
/// the trap has not sprung. Returns the writes that were hit.
pub fn sweep(mut attempt: impl FnMut(Trap) -> Option<HostWrite>) -> Vec<HostWrite> {
    let mut hit = Vec::new();
    for fault in [Fault::Kill, Fault::NoSpace, Fault::Io] {
        hit.extend((1..).map_while(|nth| attempt(Trap::new(fault, nth))));
    }
    assert!(!hit.is_empty(), "the process wrote nothing");
    hit
}

impl Trap {
    pub fn new(fault: Fault, nth: usize) -> Self {
        let counts = Box::new(|_: &HostWrite| true);
        Self {
            fault,
            nth,
            lasts: false,
            counts,
        }
    }

    /// Fails the later writes too, as storage does that stays broken.
    pub fn lasting(self) -> Self {
        Self {
            lasts: true,
            ..self
        }
    }

    /// Leaves out other writes, such as a guest's own, which never end.
    pub fn only(self, counts: impl Fn(&HostWrite) -> bool + Send + 'static) -> Self {
        let counts = Box::new(counts);
        Self { counts, ..self }
    }

    /// Runs the command's program with its arguments, variables and directory, and no input.
    pub fn run(self, command: &Command) -> (Output, Option<HostWrite>) {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read line; exec "$0" "$@""#]);
        shell.arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        command.get_current_dir().map(|it| shell.current_dir(it));
        shell.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = shell.stdin(Stdio::piped()).spawn().unwrap();
        let mut armed = self.attach(child.id());
        drop(child.stdin.take());
        // `wait_with_output` would take the tracer's stops.
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let stderr = thread::spawn(|| io::read_to_string(stderr).unwrap());
        let stdout = io::read_to_string(stdout).unwrap().into();
        let stderr = stderr.join().unwrap().into();
        let hit = armed.tracer.take().unwrap().join().unwrap();
        let status = child.wait().unwrap();
        let output = Output {
            status,
            stdout,
            stderr,
        };
        (output, hit)
    }

    /// Counts the writes of a child of this process from now on. Until [`Armed::disarm`], nobody
    /// may `wait` or `try_wait` for that child, as they would be handed its stops.
    pub fn attach(self, process: u32) -> Armed {
        let (process, is_over) = (process.cast_signed(), Arc::<AtomicBool>::default());
        let (attached, has_attached) = mpsc::channel();
        let flag = is_over.clone();
        // The kernel lets the process go when this thread ends.
        let tracer = thread::spawn(move || {
            seize(process);
            attached.send(()).unwrap();
            self.trace(process, &flag)
        });
        has_attached.recv().expect("the process can't be traced");
        Armed {
            process,
            is_over,
            tracer: Some(tracer),
        }
    }

    fn trace(&self, process: pid_t, is_over: &AtomicBool) -> Option<HostWrite> {
        let (mut count, mut hit, mut victim) = (0, None, None::<(pid_t, user_regs_struct)>);
        while victim.is_some() || !is_over.load(Ordering::Acquire) {
            let Some((thread, status)) = next_stop(process) else {
                break;
            };
            let signal = libc::WSTOPSIG(status);
            if signal != libc::SIGTRAP | 0x80 {
                let is_event = status >> 16 != 0;
                let passed_on = if is_event { 0 } else { signal.cast_unsigned() };
                ptrace(libc::PTRACE_SYSCALL, thread, passed_on as usize);
                continue;
            }
            if let Some((_, mut registers)) = victim.filter(|it| it.0 == thread) {
                registers.rax = failure(match self.fault {
                    Fault::NoSpace => libc::ENOSPC,
                    _ => libc::EIO,
                });
                set_registers(thread, &registers);
                if !self.lasts {
                    break;
                }
                victim = None;
            } else if victim.is_none()
                && let Some(registers) = registers_at_entry(thread)
                && let Some(write) = describe(thread, &registers).filter(&self.counts)
            {
                count += 1;
                if count >= self.nth {
                    hit = Some(write);
                    if self.fault == Fault::Kill {
                        kill(process, libc::SIGKILL);
                        break;
                    }
                    // The sandbox would refuse another call, so this one gets a bad descriptor or path.
                    let mut spoilt = registers;
                    (spoilt.rdi, spoilt.rsi) = (u64::MAX, 0);
                    set_registers(thread, &spoilt);
                    victim = Some((thread, registers));
                }
            }
            ptrace(libc::PTRACE_SYSCALL, thread, 0);
        }
        hit
    }
}

impl Armed {
    /// Lets the process go, and returns the write that was hit, if it came to that.
    pub fn disarm(mut self) -> Option<HostWrite> {
        self.end()
    }

    fn end(&mut self) -> Option<HostWrite> {
        let tracer = self.tracer.take()?;
        self.is_over.store(true, Ordering::Release);
        if !tracer.is_finished() {
            // The process ignores it, but the tracer wakes.
            kill(self.process, libc::SIGURG);
        }
        tracer.join().unwrap()
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        self.end();
    }
}

fn seize(process: pid_t) {
    let options = (libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE) as usize;
    let mut seen = HashSet::new();
    loop {
        let before = seen.len();
        for entry in fs::read_dir(format!("/proc/{process}/task")).unwrap() {
            let name = entry.unwrap().file_name();
            let thread: pid_t = name.to_str().unwrap().parse().unwrap();
            if seen.insert(thread) {
                // Any other may have ended, or be traced already as a new one.
                let is_seized = ptrace(libc::PTRACE_SEIZE, thread, options);
                let error = io::Error::last_os_error();
                assert!(is_seized || thread != process, "ptrace: {error}");
                ptrace(libc::PTRACE_INTERRUPT, thread, 0);
            }
        }
        if seen.len() == before {
            return;
        }
    }
}

/// Gives nothing once the process has ended, and leaves that for its owner to collect.
fn next_stop(process: pid_t) -> Option<(pid_t, c_int)> {
    let own = libc::__WALL | libc::__WNOTHREAD;
    loop {
        let (options, mut status) = (own | libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT, 0);
        // SAFETY: zeros are a valid `siginfo_t`, and each call writes only to its own local.
        let thread = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            if libc::waitid(libc::P_ALL, 0, &raw mut info, options) != 0
                || info.si_pid() == process && info.si_code != libc::CLD_TRAPPED
            {
                return None;
            }
            libc::waitpid(info.si_pid(), &raw mut status, own)
        };
        if libc::WIFSTOPPED(status) {
            return Some((thread, status));
        }
    }
}

/// What a system call returns for an error.
fn failure(number: c_int) -> u64 {
    i64::from(-number).cast_unsigned()
}

fn kill(process: pid_t, signal: c_int) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(process, signal) };
}

/// For a request whose `data` is a number. It fails if the thread has ended meanwhile.
fn ptrace(request: c_uint, thread: pid_t, data: usize) -> bool {
    // SAFETY: such a request touches no memory of ours.
    unsafe { libc::ptrace(request, thread, 0usize, data) == 0 }
}

fn registers_at_entry(thread: pid_t) -> Option<user_regs_struct> {
    // SAFETY: zeros are valid registers, and the kernel writes no more than those.
    let registers = unsafe {
        let mut registers: user_regs_struct = mem::zeroed();
        libc::ptrace(libc::PTRACE_GETREGS, thread, 0usize, &raw mut registers);
        registers
    };
    (registers.rax == failure(libc::ENOSYS)).then_some(registers)
}

fn set_registers(thread: pid_t, registers: &user_regs_struct) {
    // SAFETY: the kernel only reads them.
    unsafe { libc::ptrace(libc::PTRACE_SETREGS, thread, 0usize, registers) };
}

fn describe(thread: pid_t, registers: &user_regs_struct) -> Option<HostWrite> {
    let file = |descriptor: u64| {
        let link = format!("/proc/{thread}/fd/{descriptor}");
        let kind = fs::metadata(&link).ok()?.file_type();
        let is_stored = kind.is_file() || kind.is_dir() || kind.is_block_device();
        let path = fs::read_link(link).ok()?;
        (descriptor > 2 && is_stored && path.is_absolute()).then_some(path)
    };
    let path = |address| {
        let (memory, mut bytes) = (File::open(format!("/proc/{thread}/mem")).ok()?, [0; 4096]);
        memory.read_at(&mut bytes, address).ok()?;
        let text = std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?;
        Some(PathBuf::from(&*text.to_string_lossy()))
    };
    let creates = |flags: u64| {
        let flags = flags as c_int;
        flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE
    };
    let &user_regs_struct { rdi, rsi, rdx, .. } = registers;
    let (call, path) = match registers.orig_rax as c_long {
        libc::SYS_write | libc::SYS_writev => ("write", file(rdi)),
        libc::SYS_pwrite64 | libc::SYS_pwritev | libc::SYS_pwritev2 => ("write", file(rdi)),
        libc::SYS_sendfile => ("write", file(rdi)),
        libc::SYS_copy_file_range => ("write", file(rdx)),
        libc::SYS_fsync | libc::SYS_fdatasync | libc::SYS_syncfs => ("sync", file(rdi)),
        libc::SYS_fallocate => ("fallocate", file(rdi)),
        libc::SYS_ftruncate => ("truncate", file(rdi)),
        libc::SYS_fsetxattr | libc::SYS_fremovexattr => ("xattr", file(rdi)),
        libc::SYS_open if creates(rsi) => ("create", path(rdi)),
        libc::SYS_openat if creates(rdx) => ("create", path(rsi)),
        libc::SYS_mkdir => ("mkdir", path(rdi)),
        libc::SYS_mkdirat => ("mkdir", path(rsi)),
        libc::SYS_link | libc::SYS_symlink => ("link", path(rdi)),
        libc::SYS_linkat => ("link", path(rsi)),
        libc::SYS_rename => ("rename", path(rdi)),
        libc::SYS_renameat | libc::SYS_renameat2 => ("rename", path(rsi)),
        libc::SYS_unlink | libc::SYS_rmdir => ("unlink", path(rdi)),
        libc::SYS_unlinkat => ("unlink", path(rsi)),
        _ => return None,
    };
    let path = path.filter(|path| !path.starts_with("/proc") && !path.starts_with("/sys"))?;
    let thread = fs::read_to_string(format!("/proc/{thread}/comm")).ok()?;
    let thread = thread.trim_end().into();
    Some(HostWrite { call, path, thread })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_hits_each_write_once() {
        let hit = sweep(|trap| {
            let (directory, fault) = (tempfile::tempdir().unwrap(), trap.fault);
            let mut command = Command::new("mkdir");
            command.args(["a", "b"]).env("LC_ALL", "C");
            let (output, hit) = trap.run(command.current_dir(&directory));
            let (names, missed) = (crate::names_in(directory.path()), hit.as_ref());
            assert_eq!(output.status.success(), hit.is_none());
            assert!(missed.is_none_or(|it| !directory.path().join(&it.path).exists()));
            if hit.is_some() && fault != Fault::Kill {
                assert_eq!(names.len(), 1);
                let is_full = fault == Fault::NoSpace;
                let words = if is_full { "No space" } else { "Input/output" };
                crate::assert_has(output.stderr, &[words]);
            }
            hit
        });
        assert_eq!(hit.len(), 6);
    }
}
