//! Hosts that race for a model of a LUN, which follows SPC's rules.

use std::cell::{Cell, RefCell};

use proptest::prelude::*;

use crate::FencingError;
use crate::fencing::ioctl::{Command, Kind, Target};
use crate::fencing::reservation::{Reservation, Ticket};

#[derive(Clone, Default)]
struct Lun {
    keys: [u64; 3],
    holder: Option<usize>,
}

impl Lun {
    fn execute(&mut self, host: usize, command: Command) -> bool {
        let own = self.keys[host];
        match command {
            Command::Register { old, new } if old == own => self.keys[host] = new,
            Command::Reregister { key } => self.keys[host] = key,
            Command::Reserve { key, .. } if key == own => {
                return *self.holder.get_or_insert(host) == host;
            }
            Command::Release { key, .. } if key == own => _ = self.holder.take_if(|it| *it == host),
            Command::Preempt { key, victim, .. } if key == own && self.keys.contains(&victim) => {
                self.holder =
                    (self.holder).map(|it| if self.keys[it] == victim { host } else { it });
                self.keys = self.keys.map(|key| if key == victim { 0 } else { key });
            }
            Command::Clear { key } if key == own => self.keys = [0; 3],
            _ => return false,
        }
        self.holder.take_if(|it| self.keys[*it] == 0);
        true
    }
}

/// A host's way to the LUN. `before` runs before each of its commands.
struct Nexus<'a> {
    lun: &'a RefCell<Lun>,
    host: usize,
    can_read: bool,
    before: &'a dyn Fn(),
}

impl Target for Nexus<'_> {
    fn send(&self, command: Command) -> Result<bool, FencingError> {
        (self.before)();
        Ok(self.lun.borrow_mut().execute(self.host, command))
    }

    fn holder(&self) -> Option<u64> {
        let lun = self.lun.borrow();
        lun.holder.filter(|_| self.can_read).map(|it| lun.keys[it])
    }
}

fn nexus(lun: &RefCell<Lun>, host: usize) -> Nexus<'_> {
    Nexus {
        lun,
        host,
        can_read: false,
        before: &|| (),
    }
}

fn process(host: usize) -> Reservation {
    Reservation::with_key(0x100 << host, Kind::Holder)
}

proptest! {
    #![proptest_config(stent_testkit::seeded(512))]

    /// One side takes the LUN between any two commands of the other.
    #[test]
    fn one_side_redeems_a_ticket_and_no_third_host_gets_in(
        ticket: u64,
        is_one_host: bool,
        source_interrupts: bool,
        destination_gives_up: bool,
        moment in 0..8,
    ) {
        let (lun, hosts) = (RefCell::new(Lun::default()), [0, usize::from(!is_one_host)]);
        let sides = hosts.map(|host| RefCell::new(process(host)));
        sides[0].borrow_mut().take(&nexus(&lun, 0), false).unwrap();
        sides[0].borrow_mut().ticket = Some(Ticket::Source(ticket));
        sides[1].borrow_mut().ticket = Some(Ticket::Destination(ticket));
        let no_third = || assert!(process(2).take(&nexus(&lun, 2), false).is_err());
        let watched = |side: usize| Nexus { before: &no_third, ..nexus(&lun, hosts[side]) };
        sides[0].borrow_mut().give(&watched(0)).unwrap();

        let (first, second) = if source_interrupts { (1, 0) } else { (0, 1) };
        let (count, has) = (Cell::new(0), [Cell::new(None), Cell::new(None)]);
        let interrupt = || has[second].set(Some(sides[second].borrow_mut().take(&watched(second), false).is_ok()));
        let before = || {
            no_third();
            // On one host, the device's own lock lets in one side at a time.
            if count.replace(count.get() + 1) == moment && !is_one_host {
                interrupt();
            }
        };
        let slow = Nexus { before: &before, ..nexus(&lun, hosts[first]) };
        has[first].set(Some(sides[first].borrow_mut().take(&slow, false).is_ok()));
        if has[second].get().is_none() && !is_one_host {
            interrupt();
        }
        let mut has = has.map(|it| it.get() == Some(true));
        prop_assert!(has[0] != has[1]);
        if has[1] && destination_gives_up {
            sides[1].borrow_mut().give(&watched(1)).unwrap();
            sides[0].borrow_mut().take(&watched(0), false).unwrap();
            has = [true, false];
        }
        no_third();
        let Lun { keys, holder } = lun.borrow().clone();
        prop_assert_eq!(holder, Some(hosts[usize::from(has[1])]));
        prop_assert_eq!(keys.iter().filter(|&&key| key != 0).count(), 1);
    }

    /// Starts, take-overs, stops and kills, against the simplest account of who has the LUN.
    #[test]
    fn only_a_take_over_or_a_stop_changes_the_holder(
        steps in prop::collection::vec((0..3usize, 0..4u8, any::<bool>()), 0..24),
    ) {
        let lun = RefCell::new(Lun::default());
        let (mut owner, mut running) = (None, [None, None, None]);
        for (host, action, can_read) in steps {
            let nexus = Nexus { can_read, ..nexus(&lun, host) };
            match (running[host].take(), action) {
                (None, _) => {
                    let (mut vm, takes_over) = (process(host), action == 0);
                    let may = takes_over || owner.is_none_or(|it| it == host);
                    prop_assert_eq!(vm.take(&nexus, takes_over).is_ok(), may);
                    if may {
                        (owner, running[host]) = (Some(host), Some(vm));
                    }
                }
                (Some(_killed), 0) => {}
                (Some(mut vm), _) => {
                    prop_assert_eq!(vm.check(&nexus).is_ok(), owner == Some(host));
                    vm.leave(&nexus).unwrap();
                    owner.take_if(|it| *it == host);
                }
            }
            let Lun { keys, holder } = lun.borrow().clone();
            prop_assert_eq!(holder, owner);
            prop_assert_eq!(keys.map(|key| key != 0), [0, 1, 2].map(|it| owner == Some(it)));
        }
    }
}

/// A multipath device with a path that fails every registration, which undoes the others'.
struct BrokenPath<'a>(Nexus<'a>);

impl Target for BrokenPath<'_> {
    fn send(&self, command: Command) -> Result<bool, FencingError> {
        if !matches!(command, Command::Reregister { .. }) {
            return self.0.send(command);
        }
        self.0.send(Command::Reregister { key: 0 })?;
        Err(FencingError::Failed("no such LUN on that port".into()))
    }

    fn holder(&self) -> Option<u64> {
        None
    }
}

#[test]
fn a_reservation_that_a_renewal_has_lost_is_made_again_unless_another_host_has_it() {
    for has_a_rival in [false, true] {
        let lun = RefCell::new(Lun::default());
        let mut vm = Reservation::with_key(7, Kind::Registrants);
        let (mended, broken) = (nexus(&lun, 0), BrokenPath(nexus(&lun, 0)));
        vm.take(&mended, false).unwrap();
        assert!(matches!(vm.renew(&broken), Err(FencingError::Lapsed(_))));
        assert!(matches!(vm.check(&broken), Err(FencingError::Lapsed(_))));
        if has_a_rival {
            process(1).take(&nexus(&lun, 1), false).unwrap();
            assert!(matches!(vm.check(&mended), Err(FencingError::Fenced)));
        } else {
            vm.check(&mended).unwrap();
        }
        assert_eq!(lun.borrow().holder, Some(has_a_rival.into()));
    }
}
