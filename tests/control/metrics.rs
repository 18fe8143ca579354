//! `stent metrics` and the dashboard, with promtool as the judge.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use serde_json::json;
use stent_control::MAX_CLIENTS;
use stent_testkit::{output, require_kvm, require_program};

use crate::harness::{Outcome, Process, STENT, Site, assert_has, json};

const DASHBOARD: &[u8] = include_bytes!("../../resources/grafana/stent.json");
const MANUAL: &str = include_str!("../../docs/operations.md");
const NAME: &str = "a \"b\"\\\n# HELP";

#[test]
fn one_scrape_has_every_vm_and_all_that_the_dashboard_plots() {
    let tools = require_program("promtool", "prometheus").zip(require_program("passt", "passt"));
    let Some((promtool, _)) = tools.filter(|_| require_kvm()) else {
        return;
    };
    let registry = tempfile::tempdir().unwrap();
    let sites =
        [(); 2].map(|()| Site::named(NAME, "[[disk]]\npath = 'a.raw'\nserial = 'DB'\n[[net]]"));
    let mut vms = sites.each_ref().map(|site| {
        fs::write(site.file("a.raw"), [0; 4096]).unwrap();
        site.launch(
            site.command("run", &[])
                .env("STENT_RUNTIME_DIR", registry.path()),
        )
    });
    vms[0].reboot();
    sites[1].wait_for_the_socket(&vms[1].process);
    sites[1].stent("pause", &[]).expect(0, &[]);

    let mut serve = Command::new(STENT);
    serve
        .args(["metrics", "--listen", "127.0.0.1:0"])
        .env("STENT_RUNTIME_DIR", registry.path());
    let mut server = Process(serve.stderr(Stdio::piped()).spawn().unwrap());
    let said = BufReader::new(server.0.stderr.take().unwrap())
        .lines()
        .next();
    let url = said
        .unwrap()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap()
        .to_owned();
    let connect = |_| TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    let mut silent = Vec::from_iter((0..=MAX_CLIENTS).map(connect));
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "it was pushed out");
    let text = output(Command::new("curl").args(["-q", "-fsS", "--noproxy", "*", &url]));

    let mut check = Command::new(&promtool);
    Outcome::of(check.args(["check", "metrics"]), text.as_bytes()).expect(0, &[]);
    let values = |start: &str, label: &str| {
        let lines = text
            .lines()
            .filter(|it| it.starts_with(start) && it.contains(label));
        let mut values = Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap()));
        values.sort();
        values
    };
    assert_eq!(values("stent_vms ", ""), ["2"]);
    assert_eq!(values("stent_vm_reboots_total", ""), ["0", "1"]);
    assert_eq!(
        values("stent_vm_paused", r#"reason="requested""#),
        ["0", "1"]
    );
    assert_has(&text, &[r#"vm="a \"b\"\\\n# HELP""#, r#"disk="DB""#]);
    for family in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert_has(
            MANUAL,
            &[&format!("`{}`", family.split(' ').next().unwrap())],
        );
    }

    let mut rules = Vec::new();
    for panel in json(DASHBOARD)["panels"].as_array().unwrap() {
        let query = panel["targets"][0]["expr"].as_str().unwrap();
        let words = query.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for name in words.filter(|word| word.starts_with("stent_")) {
            let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(name);
            assert!(text.lines().any(is_sample), "there is no {name}");
        }
        let query = query
            .replace("$__rate_interval", "1m")
            .replace("$__range", "1h");
        rules.push(json!({ "record": format!("panel{}", rules.len()), "expr": query }));
    }
    let file = sites[0].file("rules.json");
    fs::write(
        &file,
        json!({ "groups": [{ "name": "stent", "rules": rules }] }).to_string(),
    )
    .unwrap();
    output(Command::new(promtool).args(["check", "rules"]).arg(file));
}

#[test]
fn the_last_good_backup_outlasts_a_restart_and_a_job_shows_while_it_runs() {
    if !require_kvm() {
        return;
    }
    let site = Site::new("[[disk]]\npath = 'a.raw'\n");
    fs::write(site.file("a.raw"), vec![1; 16 << 20]).unwrap();
    let registry = site.root.path().join("run");
    let start = || {
        let vm = site.launch(site.command("run", &[]).env("STENT_RUNTIME_DIR", &registry));
        site.wait_for_the_socket(&vm.process);
        vm
    };
    let scrape = || {
        output(
            Command::new(STENT)
                .arg("metrics")
                .env("STENT_RUNTIME_DIR", &registry),
        )
    };
    let value = |name: &str| -> f64 {
        let text = scrape();
        let line = text
            .lines()
            .find(|it| it.starts_with(&format!("stent_{name}{{")));
        line.expect(name)
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();

    let (vm, before) = (start(), now());
    assert_eq!(value("vm_last_backup_timestamp_seconds"), 0.0);
    site.stent("backup", &["good"]).expect(0, &[]);
    let taken = value("vm_last_backup_timestamp_seconds");
    assert!((before..now()).contains(&taken));
    assert_eq!(value("vm_last_backup_bytes"), f64::from(16 << 20));

    site.stent("backup", &["good"]).expect(2, &[]);
    site.stent("backup", &["slow", "--bandwidth=1M", "--detach"])
        .expect(0, &[]);
    assert_has(scrape(), &["stent_job_done_bytes{", r#"kind="backup""#]);
    assert_eq!(value("vm_jobs_running"), 1.0);
    site.stent("jobs", &["--cancel"]).expect(0, &[]);
    assert_eq!(value("vm_jobs_running"), 0.0);
    assert_eq!(value("vm_job_failures_total"), 1.0);

    drop(vm);
    let _vm = start();
    assert!((value("vm_last_backup_timestamp_seconds") - taken).abs() < 0.002);
}
