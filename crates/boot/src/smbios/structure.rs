//! The encoding that all structures share (section 6.1).

const LENGTH_FIELD: usize = 1;
const MAX_STRING_CHARACTERS: usize = 255;

/// The values that most enumerated fields start with.
pub(super) const OTHER: u8 = 1;
pub(super) const UNKNOWN: u8 = 2;

/// A string field that is left unspecified.
pub(super) const UNSPECIFIED: &str = "";

#[derive(Default)]
pub(super) struct Structures {
    bytes: Vec<u8>,
    count: u16,
    /// The length of the longest, with its strings.
    pub longest: usize,
}

impl Structures {
    /// The handle that the next structure will have.
    pub fn next_handle(&self) -> u16 {
        self.count
    }

    pub fn start(&mut self, kind: u8) -> Structure<'_> {
        let [low, high] = self.next_handle().to_le_bytes();
        Structure {
            all: self,
            fields: vec![kind, 0, low, high],
            strings: Vec::new(),
        }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// A structure whose fields are being appended.
#[must_use]
pub(super) struct Structure<'a> {
    all: &'a mut Structures,
    fields: Vec<u8>,
    strings: Vec<String>,
}

impl Structure<'_> {
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.fields.extend(bytes);
        self
    }

    pub fn byte(self, value: u8) -> Self {
        self.bytes(&[value])
    }

    pub fn word(self, value: u16) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn dword(self, value: u32) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn qword(self, value: u64) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn string(mut self, text: &str) -> Self {
        let characters = text.chars().filter(|&character| character != '\0');
        let text: String = characters.take(MAX_STRING_CHARACTERS).collect();
        // An empty string would end the structure.
        if text.is_empty() {
            return self.byte(0);
        }
        self.strings.push(text);
        let number = self.strings.len() as u8;
        self.byte(number)
    }

    /// Adds the structure, and returns its handle.
    pub fn finish(mut self) -> u16 {
        self.fields[LENGTH_FIELD] = self.fields.len() as u8;
        let start = self.all.bytes.len();
        self.all.bytes.extend(self.fields);
        self.all.bytes.extend(self.strings.join("\0").bytes());
        self.all.bytes.extend([0, 0]);
        self.all.longest = self.all.longest.max(self.all.bytes.len() - start);
        self.all.count += 1;
        self.all.count - 1
    }
}
