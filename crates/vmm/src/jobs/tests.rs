use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Wake;
use std::time::Duration;

use super::*;

const DUMP: Dump = Dump {
    file_bytes: 2,
    written_bytes: 1,
};

fn begin(jobs: &Arc<Jobs>) -> Result<PendingJob, Error> {
    jobs.begin(JobKind::Dump, "core".into(), None)
}

fn until_cancelled(progress: Callback<'_>) -> Result<Dump, Error> {
    loop {
        Progress::tell(progress, "waiting", 1, 2)?;
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_job_keeps_others_out_until_it_is_cancelled() {
    let jobs = Arc::<Jobs>::default();
    let job = begin(&jobs).unwrap().spawn(until_cancelled).unwrap();
    let refusal = begin(&jobs).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Busy);
    assert!(refusal.to_string().starts_with("a dump of this VM"));
    assert!(jobs.exclude("a change").is_err());
    assert_eq!((job.outcome(), jobs.all().len()), (None, 1));

    assert_eq!(job.follow(|_| ControlFlow::Break(())), Ok(None));
    assert!(job.cancel());
    let outcome = job.follow(|_| ControlFlow::Continue(()));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(job.progress().unwrap().step, "waiting");
    assert!(!job.cancel() && jobs.running().is_none());

    let change = jobs.exclude("a change").unwrap();
    assert!(begin(&jobs).is_err());
    drop(change);
    let next = begin(&jobs).unwrap().spawn(until_cancelled).unwrap();
    jobs.join();
    assert!(next.ended().is_some());
}

#[test]
fn only_the_latest_jobs_are_kept() {
    let jobs = Arc::<Jobs>::default();
    let run = |_| {
        let job = begin(&jobs).unwrap().spawn(|_| Ok(DUMP)).unwrap();
        assert_eq!(job.wait(), Ok(JobOutput::Dump(DUMP)));
        job.id().to_owned()
    };
    let ids = Vec::from_iter((0..Job::KEPT + 3).map(run));
    assert!(jobs.all().iter().map(Job::id).eq(&ids[3..]));
}

#[test]
fn a_cancel_says_when_it_is_too_late() {
    let jobs = Arc::<Jobs>::default();
    let _job = jobs.begin(JobKind::Migration, String::new(), Some(Box::new(|| false)));
    assert!(!jobs.running().unwrap().cancel());
}

#[test]
fn a_job_that_is_dropped_fails_and_each_change_wakes_once() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let (jobs, count) = (Arc::<Jobs>::default(), Arc::new(Count(0.into())));
    let waker = Waker::from(count.clone());
    jobs.wake_on_change(&waker);
    let job = begin(&jobs).unwrap();
    assert_eq!(count.0.load(SeqCst), 1);
    jobs.wake_on_change(&waker);
    drop(job);
    assert_eq!(count.0.load(SeqCst), 2);
    assert_eq!(jobs.all()[0].wait().unwrap_err().kind(), ErrorKind::Host);
    assert!(begin(&jobs).is_ok());
}
