use super::*;

#[test]
fn a_record_of_version_1_protects_its_base_while_the_clone_is_out_of_sight() {
    let directory = tempfile::tempdir().unwrap();
    let base = directory.path().canonicalize().unwrap().join("system.raw");
    let (fixture, record) = (
        include_str!("record-v1.json"),
        records_of(&base).join("a.json"),
    );
    fs::write(&base, [0; 512]).unwrap();
    fs::create_dir(records_of(&base)).unwrap();
    let newer = fixture.replace(": 1,", ": 2,");
    let overlay = Some("/mnt/fast/desk-001/system.qcow2".into());
    for (text, overlay) in [(fixture, overlay), (&newer, None), ("", None)] {
        fs::write(&record, text).unwrap();
        let expected = LinkedClone {
            overlay,
            is_there: false,
            record: record.clone(),
        };
        assert_eq!(LinkedClone::all(&base).unwrap(), [expected]);
        let refusal = Image::open(&base, &Default::default()).unwrap_err();
        assert!(refusal.to_string().contains("a.json"), "{refusal}");
    }
}
