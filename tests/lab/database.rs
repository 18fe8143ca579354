//! PostgreSQL under pgbench, while its disk is checkpointed, moved and backed up. `pg_amcheck` and
//! pgbench's own accounts judge the copies.

mod long {
    use std::fs::{self, File};
    use std::process::Command;
    use std::{env, thread};

    use serde_json::Value;
    use tempfile::TempDir;

    use crate::support::{Debian, Run, guest_file, on_host};

    /// PostgreSQL refuses to run as root.
    const AS_USER: &str = "/usr/bin/setpriv --reuid nobody --regid nogroup --clear-groups \
        env PATH=/usr/lib/stent/postgresql:/usr/bin PGHOST=/tmp PGDATABASE=postgres";
    /// Each of pgbench's transactions adds the same amount to all four.
    const SUMS: &str = "select sum(abalance) from pgbench_accounts \
        union select sum(tbalance) from pgbench_tellers \
        union select sum(bbalance) from pgbench_branches \
        union select sum(delta) from pgbench_history";

    fn stent(guest: &Debian, words: &str) -> Value {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stent"));
        command.args(words.split(' ')).arg("--json");
        let output = command.current_dir(&guest.directory).output().unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        let answer = serde_json::from_slice(&output.stdout).unwrap();
        println!("{words}: {answer}");
        answer
    }

    fn postgres(guest: &mut Debian, line: &str) -> String {
        guest.run(&format!("cd /tmp; {AS_USER} {line}"))
    }

    /// A server for the disk on this SCSI target, with a port to match.
    fn start_server(guest: &mut Debian, target: u8) {
        let options = format!("-k /tmp -h '' -p 500{target} -c jit=off -c shared_buffers=8MB");
        let start =
            format!("pg_ctl -D {target}/data -t 300 -l {target}.log -o \"{options}\" start");
        postgres(guest, &start);
    }

    fn mount(guest: &mut Debian, target: u8) {
        guest.run(&format!(
            "mkdir /tmp/{target}; mount $(disk {target}) /tmp/{target}"
        ));
    }

    fn transactions(guest: &mut Debian, target: u8) -> u64 {
        let query = format!("psql -p 500{target} -Atc 'select count(*) from pgbench_history'");
        postgres(guest, &query).parse().unwrap()
    }

    /// Waits until pgbench has committed some more, and returns how many in all.
    fn progress(guest: &mut Debian) -> u64 {
        let before = transactions(guest, 1);
        loop {
            guest.run("pidof pgbench || { cat /tmp/pgbench.log; false; }");
            match transactions(guest, 1) {
                now if now >= before + 20 => return now,
                _ => thread::yield_now(),
            }
        }
    }

    fn check(guest: &mut Debian, target: u8) {
        postgres(
            guest,
            &format!("pg_amcheck -p 500{target} --heapallindexed --parent-check"),
        );
        let sums = postgres(guest, &format!("psql -p 500{target} -Atc '{SUMS}'"));
        assert!(sums.parse::<i64>().is_ok(), "the accounts differ: {sums}");
    }

    fn boot() -> Debian {
        let root = env::var("STENT_DATABASE_ROOT");
        let root = root.expect("run this with `cargo xtask lab-test long::`");
        let directory = TempDir::new().unwrap();
        let file = |name| directory.path().join(name);
        let (kernel, initrd) = (guest_file("vmlinux"), guest_file("initrd"));
        let settings = format!(
            "kernel = {kernel:?}\ninitrd = {initrd:?}\nmemory = '512M'\nagent = true\n\
             uuid = '6f0c7d52-3b1e-4a8f-9c47-d2e5a1b0c913'\n\
             cmdline = 'console=ttyS0 root=LABEL=root ro run=serve quiet panic=-1 cryptomgr.notests'\n\
             [[disk]]\npath = {root:?}\nreadonly = true\n\
             [[disk]]\npath = 'data.raw'\nserial = 'data'\n"
        );
        fs::create_dir(file("ehr")).unwrap();
        fs::write(file("ehr/vm.toml"), settings).unwrap();
        File::create(file("ehr/data.raw"))
            .unwrap()
            .set_len(1 << 30)
            .unwrap();
        on_host(Command::new("/usr/sbin/mkfs.ext4").arg(file("ehr/data.raw")));
        Debian::boot(Run::command().arg("ehr"), directory)
    }

    #[test]
    #[ignore = "needs the lab"]
    fn postgresql_lives_through_a_checkpoint_a_move_and_a_frozen_increment() {
        let guest = &mut boot();
        guest.run("modprobe virtio_console; until [ -c /dev/vport*p1 ]; do sleep 0.2; done");
        guest.run("qemu-ga -p /dev/vport*p1 -t /run >/tmp/agent.log 2>&1 &");
        guest.run("mkdir -p /dev/shm; mount -t tmpfs shm /dev/shm");
        mount(guest, 1);
        guest.run("chown 65534 /tmp/1");
        postgres(
            guest,
            "initdb --no-sync --no-locale --data-checksums 1/data",
        );
        start_server(guest, 1);
        postgres(guest, "psql -p 5001 -c 'create extension amcheck'");
        postgres(guest, "pgbench -p 5001 -i -I dtGp");
        postgres(guest, "pgbench -p 5001 -n -c 2 -T 3600 >pgbench.log 2>&1 &");

        progress(guest);
        stent(guest, "backup ehr full --disk data --freeze required");
        progress(guest);
        stent(guest, "checkpoint create ehr upgrade");
        progress(guest);
        stent(guest, "checkpoint delete ehr upgrade");
        progress(guest);
        stent(guest, "disk move ehr data ehr/moved.qcow2");
        let before = progress(guest);
        let increment = stent(
            guest,
            "backup ehr night --disk data --base full --freeze required",
        );
        assert_eq!(increment["consistency"], "frozen");
        assert!(guest.directory.path().join("night/disk0.qcow2").exists());
        let after = progress(guest);
        guest.run("killall pgbench");
        check(guest, 1);

        stent(guest, "restore night restored.raw --disk data");
        let restored = guest.directory.path().join("restored.raw");
        on_host(
            Command::new("/usr/sbin/e2fsck")
                .args(["-f", "-n"])
                .arg(restored),
        );
        stent(guest, "disk add ehr restored.raw,target=2");
        mount(guest, 2);
        guest.run("rm /tmp/2/data/postmaster.pid");
        start_server(guest, 2);
        check(guest, 2);
        let kept = transactions(guest, 2);
        assert!((before..after).contains(&kept), "{before} {kept} {after}");
    }
}
