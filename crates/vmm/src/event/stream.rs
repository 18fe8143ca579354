//! One reader's place in a VM's events.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Events, Notice};

/// A VM's events in order, for a thread to wait for or a task to await, on any runtime.
///
/// It ends after [`Event::Ended`](super::Event::Ended), and doesn't keep the VM alive. The last 256
/// events are kept for a reader that falls behind. As an [`Iterator`] it waits without a timeout.
#[derive(derive_more::Debug)]
#[debug("EventStream {{ taken: {taken}, .. }}")]
pub struct EventStream {
    events: Arc<Events>,
    reader: u64,
    /// The number of the last event that was taken.
    taken: u64,
}

impl EventStream {
    pub(crate) fn new(events: Arc<Events>) -> Self {
        Self {
            reader: events.add_reader(),
            events,
            taken: 0,
        }
    }

    /// The next event, or `None` after `timeout` or at the end. With no timeout it only looks.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Notice> {
        let next = self.events.wait_after(self.taken, timeout);
        self.take(next)
    }

    /// The next event, or `None` at the end. Dropping the future loses no event.
    pub async fn next_async(&mut self) -> Option<Notice> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Like a `Stream`'s method of this name, for an adapter or an event loop of your own. The
    /// waker is called on one of the VM's threads, so it must not block.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Notice>> {
        let next = (self.events).poll_after(self.taken, self.reader, context.waker());
        next.map(|next| self.take(next))
    }

    fn take(&mut self, next: Option<Notice>) -> Option<Notice> {
        next.inspect(|notice| self.taken = notice.number)
    }
}

impl Iterator for EventStream {
    type Item = Notice;

    fn next(&mut self) -> Option<Notice> {
        self.next_timeout(Duration::MAX)
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        self.events.remove_reader(self.reader);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::task::{Wake, Waker};

    use super::super::history::BACKLOG;
    use super::*;
    use crate::{Event, Exit};

    #[test]
    fn each_reader_gets_a_bounded_backlog_and_the_end() {
        let events = Arc::<Events>::default();
        let mut early = EventStream::new(events.clone());
        assert_eq!(early.next_timeout(Duration::ZERO), None);
        (0..1000).for_each(|_| events.post(Event::Rebooted));
        events.post(Event::Ended(Ok(Exit::PoweredOff)));
        for stream in [early, EventStream::new(events.clone())] {
            let read: Vec<_> = stream.collect();
            let numbers = read.iter().map(|notice| notice.number);
            assert!(numbers.eq(1002 - BACKLOG as u64..=1001));
            assert_eq!(read[BACKLOG - 1].event, Event::Ended(Ok(Exit::PoweredOff)));
        }
    }

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    #[test]
    fn a_task_is_woken_once_and_a_dropped_future_loses_nothing() {
        let (events, count) = (Arc::<Events>::default(), Arc::<Count>::default());
        let waker = Waker::from(count.clone());
        let mut stream = EventStream::new(events.clone());
        let mut poll = || pin!(stream.next_async()).poll(&mut Context::from_waker(&waker));
        assert!(poll().is_pending() && poll().is_pending());
        events.post(Event::Ended(Ok(Exit::Stopped)));
        assert_eq!(count.0.load(Ordering::SeqCst), 1);
        assert!(matches!(
            poll(),
            Poll::Ready(Some(Notice { number: 1, .. }))
        ));
        assert_eq!(poll(), Poll::Ready(None));
    }
}
