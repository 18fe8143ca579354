//! The OpenAPI document, against its copy in the manual and against real answers.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use stent_testkit::{output, require_kvm, require_program};

use crate::harness::{Site, json};

const MANUAL: &str = include_str!("../../docs/api.md");

#[test]
fn the_served_document_is_the_manuals_and_real_answers_fit_it() {
    let validator = require_program("jsonschema", "python3-jsonschema");
    let Some(validator) = validator.filter(|_| require_kvm()) else {
        return;
    };
    let site = Site::new("");
    let mut vm = site.start(&[]);
    let (_, served) = site.curl("/v1/openapi.json", &[]);
    let copy = concat!(env!("CARGO_TARGET_TMPDIR"), "/openapi.json");
    fs::write(copy, &served).unwrap();
    let mut document = json(&served);

    site.curl("/v1/pause", &["-X", "POST"]);
    let backup = json!({ "directory": site.root.path().join("b") }).to_string();
    let streamed = ["-d", &backup, "-H", "Accept: application/x-ndjson"];
    let lines = |(_, body): (u16, Vec<u8>)| {
        let values = serde_json::Deserializer::from_slice(&body).into_iter::<Value>();
        Vec::from_iter(values.map(Result::unwrap))
    };
    let answers = [
        ("status/get", "json", lines(site.curl("/v1/status", &[]))),
        (
            "unclaimed/get",
            "json",
            lines(site.curl("/v1/unclaimed", &[])),
        ),
        (
            "backup/post",
            "x-ndjson",
            lines(site.curl("/v1/backup", &streamed)),
        ),
        (
            "backup/post",
            "x-ndjson",
            vec![json!({ "problem": lines(site.curl("/v1/backup", &streamed))[0] })],
        ),
        ("jobs/get", "json", lines(site.curl("/v1/jobs", &[]))),
    ];
    site.curl("/v1/resume", &["-X", "POST"]);
    vm.power_off();

    let kept = fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json")).unwrap();
    assert!(
        json(&kept) == document,
        "if nothing is renamed or removed, copy {copy} to docs/"
    );

    // The document then serves as the schema of one list of all the answers.
    let (mut schemas, mut instances) = (Vec::new(), Vec::new());
    for (route, media, values) in answers {
        assert!(!values.is_empty());
        let place =
            format!("#/paths/~1v1~1{route}/responses/200/content/application~1{media}/schema");
        schemas.extend(values.iter().map(|_| json!({ "$ref": place })));
        instances.extend(values);
    }
    document["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    document["prefixItems"] = json!(schemas);
    fs::write(site.file("schema"), document.to_string()).unwrap();
    let mut validate = Command::new(validator);
    validate
        .args(["-i", "answers", "schema"])
        .current_dir(&site.directory);
    fs::write(site.file("answers"), json!(instances).to_string()).unwrap();
    output(&mut validate);
    instances[0]["vcpus"] = json!("many");
    fs::write(site.file("answers"), json!(instances).to_string()).unwrap();
    assert!(!validate.output().unwrap().status.success());

    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let route = format!("`{} {path}`", method.to_uppercase());
            assert!(MANUAL.contains(&route), "docs/api.md lacks {route}");
        }
    }
}
