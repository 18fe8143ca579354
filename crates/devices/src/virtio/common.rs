//! The common configuration structure, through which a driver sets a device up
//! (Virtio 1.2, section 4.1.4.3).

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::Description;
use super::signals::NO_VECTOR;
use crate::registers::{half_of, read_bytes, value_of, write_bytes, write_dwords};
use crate::state::{StateError, require};

pub(crate) mod field {
    pub const DEVICE_FEATURE_SELECT: u64 = 0x00;
    pub const DEVICE_FEATURE: u64 = 0x04;
    pub const DRIVER_FEATURE_SELECT: u64 = 0x08;
    pub const DRIVER_FEATURE: u64 = 0x0C;
    pub const CONFIG_VECTOR: u64 = 0x10;
    pub const NUM_QUEUES: u64 = 0x12;
    pub const STATUS: u64 = 0x14;
    pub const QUEUE_SELECT: u64 = 0x16;
    pub const QUEUE_SIZE: u64 = 0x18;
    pub const QUEUE_VECTOR: u64 = 0x1A;
    pub const QUEUE_ENABLE: u64 = 0x1C;
    pub const QUEUE_NOTIFY_OFFSET: u64 = 0x1E;
    pub const QUEUE_DESCRIPTORS: u64 = 0x20;
    pub const QUEUE_AVAILABLE: u64 = 0x28;
    pub const QUEUE_USED: u64 = 0x30;
    pub const END: u64 = 0x38;
}

const RING_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct QueueRegisters {
    pub max_size: u16,
    pub size: u16,
    pub vector: u16,
    pub enabled: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// The used ring's index, as of the last time that the device stopped.
    pub position: u16,
    /// The heads of the requests that it had taken by then and not completed, which it takes again.
    #[serde(default)]
    pub postponed: Vec<u16>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Common {
    offered_features: u64,
    vector_count: u16,
    device_feature_select: u32,
    driver_feature_select: u32,
    pub features: u64,
    pub config_vector: u16,
    status: u8,
    queue_select: u16,
    pub queues: Vec<QueueRegisters>,
}

/// What a write asks of the transport.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    QueueEnabled,
    Reset,
}

impl Common {
    pub fn new(description: &Description) -> Self {
        let queue = |&size: &u16| QueueRegisters {
            max_size: size,
            size,
            vector: NO_VECTOR,
            ..QueueRegisters::default()
        };
        Self {
            offered_features: description.features | RING_FEATURES,
            vector_count: description.msix_vectors,
            device_feature_select: 0,
            driver_feature_select: 0,
            features: 0,
            config_vector: NO_VECTOR,
            status: 0,
            queue_select: 0,
            queues: description.queue_sizes.iter().map(queue).collect(),
        }
    }

    /// Checks a restored value. It may offer less than the device now does, until the next reset.
    pub fn check(&self, description: &Description) -> Result<(), StateError> {
        let new = Self::new(description);
        let accepted = if self.status & FEATURES_OK != 0 {
            self.features
        } else {
            0
        };
        require(
            (self.offered_features | accepted) & !new.offered_features == 0,
            "feature",
        )?;
        require(self.vector_count == new.vector_count, "number of vectors")?;
        let sizes = self.queues.iter().map(|queue| &queue.max_size);
        require(sizes.eq(&description.queue_sizes), "queue")
    }

    pub fn without(mut self, features: u64) -> Self {
        self.offered_features &= !features;
        self
    }

    pub fn driver_is_ready(&self) -> bool {
        self.status & (FEATURES_OK | DRIVER_OK) == FEATURES_OK | DRIVER_OK
    }

    pub fn uses_event_index(&self) -> bool {
        self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0
    }

    pub fn read(&self, offset: u64, data: &mut [u8], failure_status: u8) {
        let page = |features: u64, select: u32| match select {
            0 | 1 => half_of(features, u64::from(select) * 4),
            _ => 0,
        };
        let (device, driver) = (self.device_feature_select, self.driver_feature_select);
        let mut image = [0; field::END as usize];
        let mut put = |offset, bytes: &[u8]| write_bytes(&mut image, offset, bytes);
        put(field::DEVICE_FEATURE_SELECT, &device.to_le_bytes());
        put(
            field::DEVICE_FEATURE,
            &page(self.offered_features, device).to_le_bytes(),
        );
        put(field::DRIVER_FEATURE_SELECT, &driver.to_le_bytes());
        put(
            field::DRIVER_FEATURE,
            &page(self.features, driver).to_le_bytes(),
        );
        put(field::CONFIG_VECTOR, &self.config_vector.to_le_bytes());
        put(field::NUM_QUEUES, &(self.queues.len() as u16).to_le_bytes());
        put(field::STATUS, &[self.status | failure_status]);
        put(field::QUEUE_SELECT, &self.queue_select.to_le_bytes());
        if let Some(queue) = self.queues.get(usize::from(self.queue_select)) {
            put(field::QUEUE_SIZE, &queue.size.to_le_bytes());
            put(field::QUEUE_VECTOR, &queue.vector.to_le_bytes());
            put(field::QUEUE_ENABLE, &[queue.enabled.into()]);
            put(field::QUEUE_NOTIFY_OFFSET, &self.queue_select.to_le_bytes());
            put(field::QUEUE_DESCRIPTORS, &queue.descriptors.to_le_bytes());
            put(field::QUEUE_AVAILABLE, &queue.available.to_le_bytes());
            put(field::QUEUE_USED, &queue.used.to_le_bytes());
        }
        read_bytes(&image, offset, data);
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Effect {
        let value = value_of(data);
        // A driver reads a vector back to learn whether the device took it.
        let vector = match value as u16 {
            vector if vector < self.vector_count => vector,
            _ => NO_VECTOR,
        };
        let queue = self.queues.get_mut(usize::from(self.queue_select));
        match (offset, queue) {
            (field::DEVICE_FEATURE_SELECT, _) => self.device_feature_select = value as u32,
            (field::DRIVER_FEATURE_SELECT, _) => self.driver_feature_select = value as u32,
            (field::DRIVER_FEATURE, _) => self.accept_features(value as u32),
            (field::CONFIG_VECTOR, _) => self.config_vector = vector,
            (field::STATUS, _) if value as u8 == 0 => return Effect::Reset,
            (field::STATUS, _) => self.set_status(value as u8),
            (field::QUEUE_SELECT, _) => self.queue_select = value as u16,
            (field::QUEUE_VECTOR, Some(queue)) => queue.vector = vector,
            (_, Some(queue)) if !queue.enabled => return queue.set_up(offset, data),
            _ => {}
        }
        Effect::None
    }

    fn accept_features(&mut self, page: u32) {
        if self.status & FEATURES_OK == 0 && self.driver_feature_select < 2 {
            let shift = 32 * self.driver_feature_select;
            self.features &= !(u64::from(u32::MAX) << shift);
            self.features |= u64::from(page) << shift;
        }
    }

    fn set_status(&mut self, status: u8) {
        let acceptable = self.features & !self.offered_features == 0
            && self.features & 1 << VIRTIO_F_VERSION_1 != 0;
        let refused = if acceptable { 0 } else { FEATURES_OK };
        self.status = status & !refused & !(VIRTIO_CONFIG_S_NEEDS_RESET as u8);
    }
}

impl QueueRegisters {
    fn set_up(&mut self, offset: u64, data: &[u8]) -> Effect {
        match offset {
            field::QUEUE_SIZE => self.size = value_of(data) as u16,
            field::QUEUE_ENABLE if value_of(data) as u16 == 1 => {
                self.enabled = true;
                return Effect::QueueEnabled;
            }
            _ => write_dwords(offset, data, |offset, write| {
                let address = match offset & !7 {
                    field::QUEUE_DESCRIPTORS => &mut self.descriptors,
                    field::QUEUE_AVAILABLE => &mut self.available,
                    field::QUEUE_USED => &mut self.used,
                    _ => return,
                };
                write.apply_to_half(address, offset);
            }),
        }
        Effect::None
    }
}
