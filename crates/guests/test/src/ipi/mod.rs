//! An acknowledged IPI ping-pong between three CPUs, while a fourth may churn KVM's APIC map.
//!
//! The first CPU notes whom a ping should reach, sends it, and waits for an IPI back from each. The
//! vector changes every round, so a CPU knows a ping that is repeated, late or not its own, and
//! panics. A lost one stalls the game, and the host gives up.
//!
//! Each line of input is `ROUTE MODE SCENE ROUNDS`, as `case.rs` has them. The answer is how many
//! pings and acknowledgements were sent. `x2apic=true` chooses the APICs' mode.

mod apic;
mod case;

use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::SeqCst};

use runtime::io::input;
use runtime::{acpi, boot, console, interrupts, msr, println, ring0, smp, time};

use crate::hyperv::calls::{Hypercalls, SUCCESS};
use apic::Apic;
use case::{Case, Mode, Route, Scene, members};

const PLAYERS: usize = 3;
/// In [`Scene::Running`], this one stays in the guest while it waits.
const RUNNER: usize = 1;

/// Below the pings, so that a stray one comes first.
const RALLY: u8 = 0x38;
const FIRST_PING: u8 = 0x40;
const PING_VECTORS: u32 = 0xa0 - 3;
/// Plus the player's number.
const ACKNOWLEDGEMENT: u8 = 0xe0;

/// These differ from any host's, so KVM has to switch them around each IPI.
const X87_AND_SSE: u64 = 0b11;
const SPEC_CTRL: u32 = 0x48;
const IBRS: u64 = 1;

/// For each player, the vector of the ping that is on its way, or 0.
static EXPECTED: [AtomicU8; PLAYERS] = [const { AtomicU8::new(0) }; PLAYERS];
/// The players that have their second logical id.
static MOVED: AtomicU32 = AtomicU32::new(0);
static RALLIED: AtomicU32 = AtomicU32::new(0);
static CHURNING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
struct Cpu {
    id: u32,
    /// As a virtual processor of Hyper-V.
    index: u32,
}

#[derive(Clone, Copy)]
struct Player {
    number: usize,
    apic: Apic,
    calls: Hypercalls,
}

pub fn ping_pong() {
    let all: Vec<_> = (0..).zip(acpi::apic_ids()).collect();
    // With many CPUs, these lie in two of x2APIC's clusters.
    let cpus = [0, 1, all.len() - 2, all.len() - 1].map(|at| Cpu {
        index: all[at].0,
        id: all[at].1,
    });
    let first = Player {
        number: 0,
        apic: Apic {
            x2: boot::option("x2apic").expect("x2apic="),
        },
        calls: Hypercalls::enable(),
    };
    if first.apic.x2 {
        runtime::apic::use_x2apic();
    }
    for (number, cpu) in cpus.into_iter().enumerate().skip(1) {
        let player = Player { number, ..first };
        smp::start(cpu.id, move || player.follow(cpu));
    }
    console::enable_input();
    first.join();
    time::wait_until("the CPUs", || RALLIED.load(SeqCst) == PLAYERS as u32);

    println!("ready");
    loop {
        let line = first.read_line();
        let mut words = line.split(' ');
        Case::choose(&mut words);
        let rounds = words.next().and_then(|word| word.parse().ok());
        let rounds = rounds.expect("a number of rounds");
        first.rally();
        let acknowledgements = first.lead(rounds, &cpus);
        Case::rest();
        time::wait_until("the churn to end", || !CHURNING.load(SeqCst));
        first.rally();
        println!("{rounds} {acknowledgements}");
    }
}

impl Player {
    fn join(self) {
        ring0::set_xcr0(X87_AND_SSE);
        if has_spec_ctrl() {
            ring0::write_msr(SPEC_CTRL, IBRS);
        }
    }

    /// Has every CPU take up the current case. No fastpath takes this IPI, so none counts it.
    fn rally(self) {
        MOVED.store(0, SeqCst);
        RALLIED.store(0, SeqCst);
        self.take_position();
        self.apic.send(0, apic::TO_OTHERS | u32::from(RALLY));
        time::wait_until("the rally", || RALLIED.load(SeqCst) == PLAYERS as u32);
    }

    fn take_position(self) {
        assert_eq!(ring0::xcr0(), X87_AND_SSE);
        assert!(!has_spec_ctrl() || msr::read(SPEC_CTRL) == Some(IBRS));
        if !self.apic.x2 {
            let case = Case::current();
            let id = match self.number {
                PLAYERS => 0,
                player => case.logical_id(player, false),
            };
            apic::set(apic::FORMAT, format_of(case));
            apic::set(apic::LOGICAL_ID, id << 24);
        }
    }

    /// Returns how many acknowledgements came.
    fn lead(self, rounds: u32, cpus: &[Cpu]) -> u32 {
        let (case, mut acknowledgements) = (Case::current(), 0);
        for round in 0..rounds {
            let vector = FIRST_PING + (round % PING_VECTORS) as u8;
            let ping = case.ping(round, self.apic, cpus, MOVED.load(SeqCst));
            members(ping.reaches).for_each(|player| EXPECTED[player].store(vector, SeqCst));
            let sent = self.send(ping.destination, ping.flags | u32::from(vector));
            assert_eq!(sent, case.mode != Mode::Invalid, "round {round}");

            let mut awaited = ping.reaches;
            while awaited != 0 {
                let player = match interrupts::wait() {
                    console::VECTOR => None,
                    vector @ ACKNOWLEDGEMENT.. => Some(vector - ACKNOWLEDGEMENT),
                    vector => {
                        self.take_ping(vector);
                        Some(0)
                    }
                };
                apic::end_of_interrupt();
                if let Some(player) = player {
                    let due = awaited >> player & 1 != 0;
                    assert!(due, "round {round}: a stray answer from player {player}");
                    awaited &= !(1 << player);
                    acknowledgements += u32::from(player != 0);
                }
            }
        }
        acknowledgements
    }

    fn follow(self, cpu: Cpu) {
        self.join();
        RALLIED.fetch_add(1, SeqCst);
        loop {
            let runs = self.number == RUNNER && Case::current().scene == Scene::Running;
            let vector = if runs {
                interrupts::spin()
            } else {
                interrupts::wait()
            };
            apic::end_of_interrupt();
            if vector == RALLY {
                self.take_position();
                let churns = self.number == PLAYERS && Case::current().scene == Scene::Churn;
                CHURNING.fetch_or(churns, SeqCst);
                RALLIED.fetch_add(1, SeqCst);
                if churns {
                    self.churn(cpu);
                }
            } else if self.number < PLAYERS {
                self.take_ping(vector);
                // The first CPU has the id 0 and the index 0.
                let first = u64::from(Case::current().route == Route::Hypercall);
                assert!(self.send(first, u32::from(ACKNOWLEDGEMENT) + self.number as u32));
            }
        }
    }

    fn take_ping(self, vector: u8) {
        let (player, case) = (self.number, Case::current());
        let expected = EXPECTED[player].swap(0, SeqCst);
        assert_eq!(vector, expected, "player {player} got a stray IPI");
        // The next ping finds this player only if KVM's map has kept up.
        if case.scene == Scene::Churn && !self.apic.x2 {
            let moved = MOVED.fetch_xor(1 << player, SeqCst) >> player & 1 == 0;
            let id = case.logical_id(player, moved);
            apic::set(apic::LOGICAL_ID, id << 24);
        }
    }

    /// Returns false if it was refused.
    fn send(self, destination: u64, command: u32) -> bool {
        match Case::current().route {
            Route::Icr => self.apic.send(destination as u32, command),
            Route::HypervIcr => self.apic.send_by_hyperv(destination as u32, command),
            Route::Hypercall => {
                self.calls.interrupt_with(command.into(), destination) == Some(SUCCESS)
            }
        }
    }

    /// Each write dirties the map. Some leave it unable to resolve logical ids, and a changed APIC
    /// id inhibits APICv for the whole VM.
    fn churn(self, cpu: Cpu) {
        let format = format_of(Case::current());
        let in_both_modes = [(apic::SPURIOUS, apic::DISABLED, apic::ENABLED)];
        let in_xapic_mode = [
            (apic::LOGICAL_ID, 0x80 << 24, 0),
            (apic::LOGICAL_ID, 0xc0 << 24, 0x80 << 24),
            (apic::FORMAT, format ^ apic::FLAT ^ apic::CLUSTERED, format),
            (apic::ID, 0x7e << 24, cpu.id << 24),
        ];
        let changes = in_xapic_mode.iter().filter(|_| !self.apic.x2);
        for &(register, odd, usual) in changes.chain(&in_both_modes).cycle() {
            if Case::current().scene != Scene::Churn {
                break;
            }
            apic::set(register, odd);
            apic::set(register, usual);
        }
        CHURNING.store(false, SeqCst);
    }

    fn read_line(self) -> String {
        let mut line = String::new();
        loop {
            while !console::has_input() {
                assert_eq!(interrupts::wait(), console::VECTOR, "a stray IPI");
                apic::end_of_interrupt();
            }
            match input::<u8>(console::DATA) {
                b'\n' => return line,
                byte => line.push(byte.into()),
            }
        }
    }
}

fn format_of(case: Case) -> u32 {
    match case.mode {
        Mode::Cluster => apic::CLUSTERED,
        _ => apic::FLAT,
    }
}

fn has_spec_ctrl() -> bool {
    const STRUCTURED_FEATURES: u32 = 7;
    ring0::cpuid(STRUCTURED_FEATURES, 0)[3] >> 26 & 1 != 0
}
