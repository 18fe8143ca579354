//! Copying a disk that is in use, until the copy keeps pace with it.
