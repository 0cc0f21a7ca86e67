/* Runs programs that arrive on stdin, so that an emulator can test kernels for another CPU.
 *
 * A request is: the program's length, the number of memory regions, each region's size and bytes, the words,
 * and for each word the region that it points into (from 1) or 0. The reply is the status and the regions. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

int64_t fxq_scratch_bytes(const int64_t *words, int64_t length);
int64_t fxq_run(const int64_t *words, const int16_t *sources, int64_t length, const int64_t *slots,
                char *scratch, int64_t scratch_bytes, int64_t threads, void *pool);

static void *receive(size_t bytes) {
    void *data = malloc(bytes + 1);
    if (fread(data, 1, bytes, stdin) != bytes)
        exit(0);
    return data;
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    for (;;) {
        int64_t *header = receive(16), length = header[0], count = header[1];
        int64_t *sizes = receive(8 * count), slots[count + 1];
        slots[0] = 0;
        for (int i = 0; i < count; i++)
            slots[i + 1] = (int64_t)receive(sizes[i]);
        int64_t *words = receive(8 * length), scratch_bytes = fxq_scratch_bytes(words, length);
        int16_t *sources = receive(2 * length);
        char *room = malloc(scratch_bytes + 64), *scratch = room + -(uintptr_t)room % 64;
        int64_t status = fxq_run(words, sources, length, slots, scratch, scratch_bytes, 1, NULL);
        fwrite(&status, 8, 1, stdout);
        for (int i = 0; i < count; i++) {
            fwrite((void *)slots[i + 1], 1, sizes[i], stdout);
            free((void *)slots[i + 1]);
        }
        fflush(stdout);
        free(header), free(sizes), free(words), free(sources), free(room);
    }
}
