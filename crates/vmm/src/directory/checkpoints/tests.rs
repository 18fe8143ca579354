use super::*;

const FIXTURE: &str = include_str!("index-v1.json");

#[test]
fn version_1_names_its_checkpoints_and_each_disks_top() {
    let index = Index::parse(FIXTURE).unwrap();
    assert_eq!(index.now.points[1].name, "before 9.2");
    let top = index.top_above("/vm".as_ref(), "/vm/a.img".as_ref());
    assert_eq!(top, Some("/vm/a.img.checkpoint-00000003.qcow2".into()));
    assert_eq!(index.step.unwrap().sign, Some(Sign::Disk("a.img".into())));
    assert_eq!(rehearse_checkpoint_index(FIXTURE), Ok(2));
}

#[test]
fn an_index_that_would_lead_astray_is_refused() {
    for (old, new, complaint) in [
        ("\"version\": 1", "\"version\": 2", "upgrade stent"),
        ("\"parent\": 1 }", "\"parent\": 3 }", "make no tree"),
        ("a.img.checkpoint-00000002.qcow2", "b.raw", "make no tree"),
        ("\"is_top\": true", "\"is_top\": false", "no one top"),
        ("\"layer\": 2", "\"layer\": 3", "lacks a disk"),
        ("clean", "\\u001b[2J", "no name"),
        ("checkpoints/00000012.toml", "vm.toml", "no checkpoint's"),
    ] {
        let refusal = Index::parse(&FIXTURE.replace(old, new)).unwrap_err();
        assert!(refusal.contains(complaint), "{new}: {refusal}");
    }
}
