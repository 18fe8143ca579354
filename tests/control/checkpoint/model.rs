//! Seeded runs of writes, growth, checkpoints, reverts, deletions, restarts and kills.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Write(usize, Index, u8),
    Grow(usize),
    Create,
    Revert(Index),
    Delete(Index),
    StartOrKill,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..2usize, any::<Index>(), any::<u8>()).prop_map(|(disk, at, byte)| Step::Write(disk, at, byte)),
        1 => (0..2usize).prop_map(Step::Grow),
        5 => Just(Step::Create),
        2 => any::<Index>().prop_map(Step::Revert),
        3 => any::<Index>().prop_map(Step::Delete),
        4 => Just(Step::StartOrKill),
    ]
}

fn follow(steps: Vec<Step>) {
    let (site, mut twins) = site_with(&["a.raw", "b.qcow2"], MIB / 2);
    let (mut vm, mut kept) = (None, Vec::new());
    for (number, step) in steps.into_iter().enumerate() {
        match step {
            Step::Write(disk, at, byte) => {
                let page = at.index(twins[disk].len() / PAGE);
                write(&site, vm.as_mut(), &mut twins, disk, page, byte);
            }
            Step::Grow(disk) => grow(&site, &mut twins, disk),
            Step::Create => {
                checkpoint(&site, "create", &number.to_string());
                kept.push((number.to_string(), twins.clone()));
            }
            Step::Revert(_) | Step::Delete(_) if kept.is_empty() => {}
            Step::Revert(which) => {
                vm.take().iter_mut().for_each(Running::power_off);
                let (name, then) = which.get(&kept);
                checkpoint(&site, "revert", name);
                twins.clone_from(then);
            }
            Step::Delete(which) => {
                checkpoint(&site, "delete", &kept.remove(which.index(kept.len())).0);
                assert_like(&site, &twins);
            }
            Step::StartOrKill if vm.take().is_some() => {}
            Step::StartOrKill => vm = Some(site.start(&[])),
        }
    }
    drop(vm);
    assert_like(&site, &twins);
    for (name, then) in &kept {
        checkpoint(&site, "revert", name);
        assert_like(&site, then);
        checkpoint(&site, "delete", name);
        assert_like(&site, then);
    }
    assert_no_trace(&site);
    assert_eq!(
        [top(&site, 0), top(&site, 1)],
        ["a.raw", "b.qcow2"].map(|it| site.file(it))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..stent_testkit::seeded(3) })]

    #[test]
    fn every_checkpoint_keeps_what_its_twin_had(steps in vec(step(), 40)) {
        if can_run() {
            follow(steps);
        }
    }
}

mod sweeps {
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..stent_testkit::seeded(30) })]

        #[test]
        #[ignore = "it takes a minute"]
        fn every_checkpoint_keeps_what_its_twin_had(steps in vec(step(), 60)) {
            if can_run() {
                follow(steps);
            }
        }
    }
}
