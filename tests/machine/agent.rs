//! An agent that dies at the worst moments. The test plays it, through the guest's port.

use std::thread;

use serde_json::{Value, json};
use stent::ErrorKind;
use stent_guests::Console;

use crate::harness::{Guest, scenario};

#[track_caller]
pub fn order(console: &mut Console, line: &str) -> String {
    console.send(line);
    console.until("done").concat()
}

pub fn answer(console: &mut Console, result: Value) {
    order(console, &format!("write {}", json!({ "return": result })));
}

/// Answers the sync that opens each exchange, and reads the command after it.
#[track_caller]
pub fn expect(console: &mut Console, command: &str) {
    let read =
        |console: &mut Console| -> Value { serde_json::from_str(&order(console, "read")).unwrap() };
    let sync = read(console);
    answer(console, sync["arguments"]["id"].clone());
    assert_eq!(read(console)["execute"], command);
}

#[test]
fn what_an_agent_froze_before_it_died_is_thawed_by_the_next() {
    let mut guest = scenario!("agent").configure(|it| it.agent(true)).start();
    let Guest { vm, console, .. } = &mut guest;
    console.until("ready");
    order(console, "open");
    thread::scope(|scope| {
        let freeze = scope.spawn(|| vm.agent()?.freeze());
        expect(console, "guest-fsfreeze-status");
        answer(console, json!("thawed"));
        // The second agent dies too.
        for command in ["guest-fsfreeze-freeze", "guest-fsfreeze-thaw"] {
            expect(console, command);
            order(console, "close");
            order(console, "open");
        }
        expect(console, "guest-fsfreeze-thaw");
        answer(console, json!(1));
        assert_eq!(freeze.join().unwrap().unwrap_err().kind(), ErrorKind::Guest);
    });
}
