//! The routes, as curl sees them.

use serde_json::json;
use stent::control::api::MAX_KEYS;
use stent_testkit::{require_kvm, require_program};

use crate::harness::{SCREEN, Site, drawn_colour, json};

#[test]
fn curl_drives_every_route() {
    if !require_kvm() || require_program("curl", "curl").is_none() {
        return;
    }
    let site = Site::new(SCREEN);
    let mut vm = site.start(&[]);
    let (code, status) = site.curl("/v1/status", &[]);
    assert_eq!((code, &json(&status)["state"]), (200, &json!("running")));

    vm.tell("draw 123456");
    let (_, picture) = site.curl("/v1/screenshot", &[]);
    assert_eq!(drawn_colour(&picture), Some(0x123456));

    vm.tell("probe");
    let unclaimed = json(&site.curl("/v1/unclaimed", &[]).1);
    let probe = json!({"address": "0x2e8", "reads": 1, "writes": 0});
    assert!(unclaimed["ports"].as_array().unwrap().contains(&probe));

    vm.console.send("keys 4");
    let chords = ["-d", r#"{"chords": ["esc"]}"#];
    let text = ["-d", r#"{"text": "a"}"#, "-H", "Expect: 100-continue"];
    assert_eq!(site.curl("/v1/keys", &chords), (204, vec![]));
    assert_eq!(site.curl("/v1/keys", &text), (204, vec![]));
    assert_eq!(vm.console.until("done"), ["[01, 81, 1e, 9e]"]);

    assert_eq!(site.curl("/v1/power-button", &["-X", "POST"]).0, 204);
    vm.tell("button");

    let (code, status) = site.curl("/v1/stop", &["-d", r#"{"force": true}"#]);
    assert_eq!(code, 200);
    assert_eq!(json(&status)["end"]["reason"], "power_cut");
    assert_eq!(vm.process.wait(), Some(1));
}

#[test]
fn a_wrong_request_is_refused_with_a_code_and_the_vm_runs_on() {
    if !require_kvm() || require_program("curl", "curl").is_none() {
        return;
    }
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let (header, body) = (format!("X: {}", "x".repeat(9000)), "x".repeat(70_000));
    let chunked = ["-d", "{}", "-H", "Transfer-Encoding: chunked"];
    let keys = |count| json!({ "chords": vec!["none"; count] }).to_string();
    let (most_keys, too_many_keys) = (keys(MAX_KEYS), keys(MAX_KEYS + 1));
    let cases: [(&str, &[&str], u16, &str); 12] = [
        ("/v2/status", &[], 404, "not_found"),
        ("/v1/stop", &[], 405, "method_not_allowed"),
        ("/v1/stop", &["-d", r#"{"timeout": 1}"#], 400, "bad_request"),
        ("/v1/stop", &["-d", "force"], 400, "bad_request"),
        ("/v1/stop", &chunked, 411, "length_required"),
        ("/v1/keys", &["-d", "{}"], 400, "bad_request"),
        ("/v1/keys", &["-d", r#"{"text": "é"}"#], 400, "unknown_key"),
        ("/v1/keys", &["-d", &most_keys], 400, "unknown_key"),
        ("/v1/keys", &["-d", &too_many_keys], 413, "body_too_large"),
        ("/v1/keys", &["-d", &body], 413, "body_too_large"),
        ("/v1/status", &["-H", &header], 431, "headers_too_large"),
        ("/v1/screenshot", &[], 409, "no_screen"),
    ];
    for (path, arguments, status, error) in cases {
        let (code, body) = site.curl(path, arguments);
        assert_eq!((code, &json(&body)["error"]), (status, &json!(error)));
        assert!(json(&body)["message"].as_str().unwrap().contains("; "));
    }
    vm.power_off();
}
