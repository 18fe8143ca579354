//! The buttons on the case, and the events that tell of them.

use std::iter;
use std::process::Stdio;

use stent::control::api::{Code, Happening};
use stent::control::{Client, ClientError};
use stent_testkit::{require_kvm, wait_until};

use crate::harness::{Site, assert_has, json};

#[test]
fn every_follower_sees_every_event_until_the_end() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let client = Client::new(&site.directory).unwrap();
    let mut events = client.events().unwrap().map(Result::unwrap);
    site.stent("pause", &[]).expect(0, &[]);
    assert_eq!(events.next().unwrap().event, Happening::Paused);
    let status = site.status(0);
    assert_eq!(
        (&status["state"], &status["pause"]["reason"]),
        (&"paused".into(), &"requested".into())
    );

    let mut late = site.command("events", &["--json"]);
    let mut late = late.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(late.stdout.take().unwrap()));
    assert_eq!(json(lines.next().unwrap().unwrap().as_bytes())["number"], 1);

    site.stent("resume", &[]).expect(0, &[]);
    site.stent("reset", &[]).expect(0, &[]);
    vm.console.until("ready");
    vm.power_off();
    let rest = [Happening::Resumed, Happening::Rebooted, Happening::Ended];
    assert_eq!(Vec::from_iter(events.map(|it| it.event)), rest);
    assert_has(
        lines.last().unwrap().unwrap(),
        &[r#""number":4"#, "powered_off"],
    );
    assert!(late.wait().unwrap().success());
    site.stent("pause", &[]).refused(6, &["not running"]);
}

#[test]
fn followers_leave_room_for_requests_and_for_each_other() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let client = Client::new(&site.directory).unwrap();
    let mut followers = Vec::from_iter(iter::repeat_with(|| client.events().unwrap()).take(16));
    let refusal = client.events().err();
    assert!(matches!(refusal, Some(ClientError::Refused(it)) if it.error == Code::TooManyClients));
    client.status().unwrap();
    followers.pop();
    wait_until(|| client.events().is_ok());
    vm.power_off();
}

#[test]
fn an_nmi_reaches_the_guest() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    site.stent("nmi", &[]).expect(0, &[]);
    while !vm.console.try_line().unwrap().contains("exception 2 ") {}
}

#[test]
fn stopping_a_paused_guest_lets_it_answer() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("stop-timeout = '10min'");
    let mut vm = site.start(&[]);
    site.stent("pause", &[]).expect(0, &[]);
    std::thread::scope(|scope| {
        let stop = scope.spawn(|| site.stent("stop", &[]));
        vm.tell("button");
        vm.power_off();
        stop.join()
            .unwrap()
            .expect(0, &["up to 600 s", "powered off"]);
    });
}
