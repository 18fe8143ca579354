//! The index of a VM's checkpoints. Whatever is accepted must merge down to no overlay at all.

use stent_vmm::rehearse_checkpoint_index;

use crate::Input;

/// It must reach "a refusal" and "a merge".
pub fn run(input: &mut Input<'_>) {
    let (first, step) = (state(input), state(input));
    let step = match input.one_in(4) {
        true => format!(r#"{{"next":{step},"sign":{{"disk":"a.raw"}}}}"#),
        false => "null".into(),
    };
    let version = input.usually(1);
    let text = format!(r#"{{"version":{version},"now":{first},"step":{step},"garbage":[]}}"#);
    let mut bytes = text.into_bytes();
    input.damage(4, &mut bytes);
    let outcome = rehearse_checkpoint_index(&String::from_utf8_lossy(&bytes));
    input.reach_if(outcome.is_err(), "a refusal");
    input.reach_if(outcome.is_ok_and(|checkpoints| checkpoints > 1), "a merge");
}

/// A tree with its last layer for a top, unless a number has been changed.
fn state(input: &mut Input<'_>) -> String {
    let count = 2 + input.below(6);
    let layers = Vec::from_iter((0..count).map(|id| {
        let kind = match id {
            0 => r#""base":{"format":null,"backing":false,"had_serial":false,"had_sector_size":false,"size":512}"#.into(),
            _ => {
                let parent = input.below(id);
                format!(r#""overlay":{{"parent":{}}}"#, input.usually(parent))
            }
        };
        let (path, is_top) = (format!("a.raw.checkpoint-{id:08x}.qcow2"), (id == count - 1) != input.one_in(50));
        format!(r#"{{"id":{id},"path":"{path}","is_top":{is_top},"kind":{{{kind}}}}}"#)
    }));
    let points = Vec::from_iter((0..input.below(5)).map(|id| {
        let (layer, time) = (input.below(count - 1), input.number());
        let disks = format!(r#"[{{"layer":{},"size":512}}]"#, input.usually(layer));
        let flags = r#""guest":"frozen","has_memory":false,"is_deleting":false"#;
        let time = format!(r#""milliseconds_since_1970":{time}"#);
        format!(r#"{{"id":{id},"name":"{id}","parent":null,{time},{flags},"disks":{disks}}}"#)
    }));
    let (points, layers) = (points.join(","), layers.join(","));
    format!(r#"{{"current":0,"points":[{points}],"layers":[{layers}]}}"#)
}
