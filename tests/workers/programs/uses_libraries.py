import file_library
import plain_library
import thread_library


class Probe:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return plain_library.clip(50), thread_library.thread.is_alive(), file_library.file.read(3)
