#include "allreduce/tensor_iter.h"

void pl_tensor_iter_start(pl_tensor_iter *iter, const pl_tensors *tensors, pl_range words,
                          unsigned wanted) {
    iter->word = 0;
    iter->words = 0;
    iter->tensors = tensors;
    iter->range = words;
    iter->wanted = wanted;
    iter->tensor = pl_tensor_at(tensors, words.first * PL_WORD);
}

static size_t first_element(const pl_tensor_iter *iter) {
    return (iter->range.first + iter->word) * PL_WORD;
}

static void copy_staged_word(pl_tensor_iter *iter, unsigned arrays, bool to_staging) {
    size_t first = first_element(iter);
    const pl_tensor *last = iter->tensors->items + iter->tensors->count - 1;
    for (const pl_tensor *tensor = &iter->tensors->items[iter->tensor];
         tensor <= last && tensor->first < first + PL_WORD; tensor++) {
        size_t at = PL_MAX(first, tensor->first);
        size_t count = PL_MIN(first + PL_WORD, tensor->first + tensor->count) - at;
        for (unsigned array = 0; array < PL_ARRAYS && count > 0; array++) {
            if (!(arrays >> array & 1) || !tensor->arrays.all[array])
                continue;
            void *theirs = tensor->arrays.all[array] + (at - tensor->first);
            void *ours = iter->staging[array] + (at - first);
            memcpy(to_staging ? ours : theirs, to_staging ? theirs : ours, count * sizeof(float));
        }
    }
}

bool pl_tensor_iter_next(pl_tensor_iter *iter, size_t max_words) {
    iter->word += iter->words;
    if (iter->word == iter->range.count)
        return false;
    size_t first = first_element(iter);
    const pl_tensor *tensor = &iter->tensors->items[iter->tensor];
    for (; first >= tensor->first + tensor->count; tensor++)
        iter->tensor++;

    size_t offset = iter->offset = first - tensor->first;
    size_t full_words = (tensor->count - offset) / PL_WORD;
    size_t allowed = PL_MIN(max_words, iter->range.count - iter->word);
    iter->staged = full_words == 0;
    iter->words = iter->staged ? 1 : PL_MIN(full_words, allowed);
    for (unsigned array = 0; array < PL_ARRAYS; array++) {
        float *start = tensor->arrays.all[array];
        iter->arrays.all[array] = !start         ? NULL
                                  : iter->staged ? iter->staging[array]
                                                 : start + offset;
    }
    if (iter->staged) {
        memset(iter->staging, 0, sizeof iter->staging);
        copy_staged_word(iter, iter->wanted, true);
    }
    return true;
}

void pl_tensor_iter_write_back(pl_tensor_iter *iter) {
    if (iter->staged)
        copy_staged_word(iter, pl_written(iter->tensors->form), false);
}
